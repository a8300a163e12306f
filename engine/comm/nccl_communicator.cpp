#include "engine/comm/nccl_communicator.h"

#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "engine/util/clock.h"
#include "engine/util/text.h"

namespace shardline {
namespace {

constexpr int kSecondsToEnd = 5;
/// How long an abort waits for a thread that is inside NCCL.
constexpr int kTicksToLeaveNccl = 20;
/// A dead peer shows in NCCL first, so the hub gets this long to name it.
constexpr double kSecondsForVerdict = 3;

/// For a thread of our own. Without the relaxed mode, its calls would break the capture of any CUDA graph
/// in the process.
void prepare_cuda_thread(c10::Device device) {
  c10::cuda::set_device(device.index());  // first, or the next call opens a context on GPU 0
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  C10_CUDA_CHECK(cudaThreadExchangeStreamCaptureMode(&mode));
}

}  // namespace

NcclCommunicator::NcclCommunicator(const Team& team, c10::Device device, const GroupOptions& options)
    : watchdog_(team.watchdog()), device_(device), advice_(options.network.advice) {
  ncclUniqueId id{};
  team.together(options.start_up(), [&] {
    const ncclResult_t result = team.rank() == 0 ? ncclGetUniqueId(&id) : ncclSuccess;
    TORCH_CHECK(result == ncclSuccess, "NCCL did not start: ", ncclGetErrorString(result));
  });
  team.broadcast(options.start_up(), std::string(id.internal, sizeof id.internal))
      .copy(id.internal, sizeof id.internal);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  const c10::cuda::CUDAGuard on_device(device);

  // Nobody has to wait for the closer. Ending may wait for a frozen peer, and it frees device memory, which
  // waits for every other communicator's kernels.
  std::packaged_task<void(c10::Device, std::future<Ending>)> closer(&close_when_told);
  closed_ = closer.get_future();
  std::thread(std::move(closer), device, order_.get_future()).detach();
  try {
    call([&](ncclComm_t comm) {
      const ncclResult_t state = ncclCommInitRankConfig(&comm, team.size(), id, team.rank(), &config);
      comm_ = comm;
      return state;
    });
    monitor_ = std::jthread([this](const std::stop_token& stop) { monitor(stop); });
    ticker_ = watchdog_.on_tick([this] { tick(); });
  } catch (...) {
    close(false);
    throw;
  }
}

NcclCommunicator::~NcclCommunicator() { close(!watchdog_.failed()); }

void NcclCommunicator::call(c10::function_ref<ncclResult_t(ncclComm_t)> start) {
  std::unique_lock lock(mutex_);
  watchdog_.check();  // after a fault there is no communicator
  ncclResult_t state = start(comm_);
  for (double polled = seconds_now(); state == ncclInProgress;) {
    lock.unlock();
    std::this_thread::yield();
    if (seconds_now() - polled > 0.05) {
      polled = seconds_now();
      watchdog_.poll();
    }
    lock.lock();
    watchdog_.check();
    ncclCommGetAsyncError(comm_, &state);
  }
  if (state == ncclSuccess) return;
  const std::string symptom = describe(state);
  lock.unlock();
  watchdog_.blame(symptom);
}

void NcclCommunicator::launch(c10::function_ref<ncclResult_t(ncclComm_t, cudaStream_t)> start) {
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(device_.index());
  call([&](ncclComm_t comm) { return start(comm, stream); });
  const std::scoped_lock lock(event_mutex_);
  latest_.record(stream);
  under_way_ = true;
}

std::string NcclCommunicator::describe(ncclResult_t state) const {
  return text("NCCL reports {} ({}). NCCL_DEBUG=WARN tells more.{}{}", ncclGetErrorString(state),
              ncclGetLastError(comm_), advice_.empty() ? "" : "\n", advice_);
}

void NcclCommunicator::tick() {
  if (!watchdog_.failed()) {
    if (under_way_) watchdog_.still_waiting();
    return;
  }
  // NCCL should be aborted only while no thread is inside it. But one that stays there is waiting for the
  // device, as when the stream's queue is full, and only the abort gets it out.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (lock || ++ticks_since_fault_ > kTicksToLeaveNccl) end(false);
}

void NcclCommunicator::monitor(const std::stop_token& stop) {
  std::mutex sleeping;
  std::unique_lock asleep(sleeping);
  std::condition_variable_any alarm;
  const auto stopped = [&] { return stop.stop_requested() || watchdog_.failed(); };
  try {
    prepare_cuda_thread(device_);
    double healthy_at = seconds_now();
    while (!alarm.wait_for(asleep, stop, std::chrono::milliseconds(100), stopped)) {
      {
        const std::scoped_lock lock(event_mutex_);
        under_way_ = !latest_.query();
      }
      const std::scoped_lock lock(mutex_);
      if (ordered_) return;
      ncclResult_t state = ncclSuccess;
      ncclCommGetAsyncError(comm_, &state);
      if (state == ncclSuccess || state == ncclInProgress) {
        healthy_at = seconds_now();
      } else if (seconds_now() - healthy_at > kSecondsForVerdict) {
        watchdog_.fail_without_waiting("could not communicate: " + describe(state));
      }
    }
  } catch (const c10::Error& error) {
    watchdog_.fail_without_waiting(text("lost its GPU: {}", error.what_without_backtrace()));
  }
}

void NcclCommunicator::end(bool healthy) {
  if (!ordered_.exchange(true)) order_.set_value({comm_.exchange(nullptr), healthy});
}

void NcclCommunicator::close(bool healthy) {
  ticker_ = nullptr;
  {
    const std::scoped_lock lock(mutex_);
    end(healthy);
  }
  closed_.wait_for(std::chrono::seconds(2 * kSecondsToEnd));
}

void NcclCommunicator::close_when_told(c10::Device device, std::future<Ending> order) {
  prepare_cuda_thread(device);
  const auto [comm, healthy] = order.get();
  if (comm == nullptr) return;
  // Finalising flushes what the network still holds for the peers.
  ncclResult_t state = healthy ? ncclCommFinalize(comm) : ncclInternalError;
  for (const double deadline = seconds_now() + kSecondsToEnd;
       state == ncclInProgress && seconds_now() < deadline;) {
    std::this_thread::yield();
    ncclCommGetAsyncError(comm, &state);
  }
  (state == ncclSuccess ? ncclCommDestroy : ncclCommAbort)(comm);
}

}  // namespace shardline
