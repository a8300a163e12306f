#include "engine/comm/nccl_communicator.h"

#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "engine/util/clock.h"
#include "engine/util/text.h"

namespace shardline {
namespace {

using namespace std::chrono_literals;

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

/// Each engine has a communicator, and torch.distributed has more. With this, NCCL starts their kernels in
/// the order of the calls. Without it, two that run at once can deadlock. NCCL reads it at the process's
/// first collective, which is often a framework's, so it is set as the library loads.
[[maybe_unused]] const int kLaunchOrder = ::setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", 0);

/// NCCL_COMM_BLOCKING=0 overrules our choice, and calls then return before the host's part is done.
ncclResult_t finished(ncclResult_t state, ncclComm_t comm, const Team& team) {
  while (state == ncclInProgress && !team.watchdog().failed()) {
    std::this_thread::yield();
    ncclCommGetAsyncError(comm, &state);
  }
  return state;
}

struct Keeper {
  Team team;
  ncclUniqueId id;
  c10::Device device;
  std::shared_ptr<std::atomic<bool>> calling;
  std::future<bool> order;
  std::promise<std::pair<ncclResult_t, ncclComm_t>> started{};

  void operator()() {
    prepare_cuda_thread(device);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 1;
    ncclComm_t comm = nullptr;
    const ncclResult_t state = ncclCommInitRankConfig(&comm, team.size(), id, team.rank(), &config);
    started.set_value({finished(state, comm, team), comm});
    const bool healthy = order.get();
    if (comm == nullptr) return;
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 7)
    // An abort would free the communicator under the caller. This gets the caller out, and frees nothing.
    if (*calling) ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT);
    for (int naps = 0; *calling && naps < 100; ++naps) std::this_thread::sleep_for(20ms);
#endif
    // Finalising flushes what the network still holds for the peers.
    const bool flushed = healthy && finished(ncclCommFinalize(comm), comm, team) == ncclSuccess;
    (flushed ? ncclCommDestroy : ncclCommAbort)(comm);
  }
};

}  // namespace

NcclCommunicator::NcclCommunicator(const Team& team, c10::Device device, const GroupOptions& options)
    : team_(team), watchdog_(team.watchdog()), device_(device), advice_(options.network.advice) {
  ncclUniqueId id{};
  team.together(options.start_up(), [&] {
    const ncclResult_t result = team.rank() == 0 ? ncclGetUniqueId(&id) : ncclSuccess;
    TORCH_CHECK(result == ncclSuccess, "NCCL did not start: ", describe(result));
  });
  team.broadcast(options.start_up(), std::string(id.internal, sizeof id.internal))
      .copy(id.internal, sizeof id.internal);

  Keeper keeper{team, id, device, calling_, order_.get_future()};
  auto started = keeper.started.get_future();
  std::packaged_task<void()> task(std::move(keeper));
  closed_ = task.get_future();
  std::thread(std::move(task)).detach();
  try {
    const auto is_ready = [](const auto& future, auto patience) {
      return future.wait_for(patience) == std::future_status::ready;
    };
    while (!is_ready(started, 50ms)) is_ready(closed_, 0s) ? closed_.get() : watchdog_.poll();
    const auto [state, comm] = started.get();
    comm_ = comm;
    if (state != ncclSuccess) watchdog_.blame(describe(state));
    monitor_ = std::jthread([this](const std::stop_token& stop) { monitor(stop); });
    ticker_ = watchdog_.on_tick([this] { tick(); });
  } catch (...) {
    end(false);
    throw;
  }
}

/// Ending may wait for a frozen peer, and it frees device memory, which waits for every other communicator's
/// kernels.
NcclCommunicator::~NcclCommunicator() {
  ticker_ = nullptr;
  {
    const std::scoped_lock lock(mutex_);
    end(!watchdog_.failed());
  }
  closed_.wait_for(10s);
}

void NcclCommunicator::call(c10::function_ref<ncclResult_t(ncclComm_t)> start) {
  std::unique_lock lock(mutex_);
  watchdog_.check();  // after a fault there is no communicator
  *calling_ = true;
  const ncclResult_t state = finished(start(comm_), comm_, team_);
  *calling_ = false;
  lock.unlock();
  if (state != ncclSuccess) watchdog_.blame(describe(state));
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
              ncclGetLastError(nullptr), advice_.empty() ? "" : "\n", advice_);
}

void NcclCommunicator::tick() {
  if (!watchdog_.failed()) {
    if (under_way_ || *calling_) watchdog_.still_waiting();
    return;
  }
  // NCCL should be aborted only while no thread is inside it. But one that stays there is waiting for a
  // peer to connect, or for room in the stream's queue, and only the keeper can get it out.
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
    while (!alarm.wait_for(asleep, stop, 100ms, stopped)) {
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
  if (!ordered_.exchange(true)) order_.set_value(healthy);
}

}  // namespace shardline
