// A communicator of the engine's own, on the NCCL library that torch loads. It does not go through
// c10d's ProcessGroupNCCL: torch 2.16 no longer ships that class's header, and its watchdog ends
// the process by default, where we want to throw.
#include "engine/comm/nccl_group.h"

#include <c10/core/Event.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <nccl.h>

#include <future>

#include "engine/util/clock.h"
#include "engine/util/text.h"

namespace shardline {
namespace {

ncclDataType_t nccl_type(DType dtype) {
  switch (dtype) {
    case DType::f32: return ncclFloat32;
    case DType::f64: return ncclFloat64;
    case DType::bf16: return ncclBfloat16;
    case DType::f16: return ncclFloat16;
    default: return ncclUint8;
  }
}

constexpr int kSecondsToEnd = 5;

/// Ends a communicator on a thread of its own, which nobody has to wait for. Ending may wait for
/// a frozen peer, and it frees device memory, which waits for every other communicator's kernels.
std::future<void> end_in_background(ncclComm_t comm, c10::Device device, bool healthy) {
  std::packaged_task<void()> task([=] {
    c10::cuda::set_device(device.index());
    // Finalising flushes what the network still holds for the peers.
    ncclResult_t state = healthy ? ncclCommFinalize(comm) : ncclInternalError;
    for (const double deadline = seconds_now() + kSecondsToEnd;
         state == ncclInProgress && seconds_now() < deadline;) {
      std::this_thread::yield();
      ncclCommGetAsyncError(comm, &state);
    }
    (state == ncclSuccess ? ncclCommDestroy : ncclCommAbort)(comm);
  });
  std::future<void> ended = task.get_future();
  std::thread(std::move(task)).detach();
  return ended;
}

/// NCCL may be aborted only while no thread is inside it. So the communicator is non-blocking,
/// and every call into it holds the mutex.
class NcclGroup final : public Group {
 public:
  NcclGroup(const Team& team, Kernels& kernels, const GroupOptions& options)
      : team_(team), kernels_(kernels) {
    if (options.reduce_in_fp32) received_ = kernels.allocate(DType::byte, options.largest_bytes);
    ncclUniqueId id{};
    team.together(options.start_up(), [&] {
      const ncclResult_t result = team.rank() == 0 ? ncclGetUniqueId(&id) : ncclSuccess;
      TORCH_CHECK(result == ncclSuccess, "NCCL did not start: ", ncclGetErrorString(result));
    });
    team.broadcast(options.start_up(), std::string(id.internal, sizeof id.internal))
        .copy(id.internal, sizeof id.internal);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    const c10::cuda::CUDAGuard on_device(kernels.device());
    watcher_ = team.watchdog().on_tick([this] { watch(); });
    try {
      call([&] { return ncclCommInitRankConfig(&comm_, team.size(), id, team.rank(), &config); });
    } catch (...) {
      close(false);
      throw;
    }
  }

  ~NcclGroup() override { close(!team_.watchdog().failed()); }

  void reduce_scatter(const View& whole, const Sum& sum) override {
    const View own = whole.shard(team_.rank(), team_.size());
    const ncclDataType_t type = nccl_type(whole.dtype);
    if (!received_.defined() || whole.dtype == sum.shard.dtype) {
      launch([&](cudaStream_t stream) {
        return ncclReduceScatter(whole.data, own.data, own.count, type, ncclSum, comm_, stream);
      });
      return kernels_.accumulate(sum, {.count = 1, .own = own});
    }
    const View received = received_.part(0, whole.bytes()).as(whole.dtype);
    launch([&](cudaStream_t stream) {
      ncclGroupStart();
      for (int peer = 0; peer < team_.size(); ++peer) {
        if (peer == team_.rank()) continue;
        ncclSend(whole.shard(peer, team_.size()).data, own.count, type, peer, comm_, stream);
        ncclRecv(received.shard(peer, team_.size()).data, own.count, type, peer, comm_, stream);
      }
      return ncclGroupEnd();  // also returns the first error of the calls above
    });
    kernels_.accumulate(sum, {team_.size(), team_.rank(), own, received, own.count});
  }

  void all_gather(const View& whole) override {
    const View own = whole.shard(team_.rank(), team_.size());
    launch([&](cudaStream_t stream) {
      return ncclAllGather(own.data, whole.data, own.bytes(), ncclUint8, comm_, stream);
    });
  }

  void broadcast(const View& bytes) override {
    launch([&](cudaStream_t stream) {
      return ncclBroadcast(bytes.data, bytes.data, bytes.bytes(), ncclUint8, 0, comm_, stream);
    });
  }

  void all_reduce(const View& values, std::int64_t maxima) override {
    const std::int64_t sums = values.count - maxima;
    double* data = values.get<double>();
    launch([&](cudaStream_t stream) {
      ncclGroupStart();
      ncclAllReduce(data, data, sums, ncclFloat64, ncclSum, comm_, stream);
      ncclAllReduce(data + sums, data + sums, maxima, ncclFloat64, ncclMax, comm_, stream);
      return ncclGroupEnd();
    });
  }

  void all_to_all(const std::vector<Transfer>& sends, const std::vector<Transfer>& receives) override {
    if (sends.empty() && receives.empty()) return;
    launch([&](cudaStream_t stream) {
      ncclGroupStart();
      for (const auto& [peer, bytes] : sends)
        ncclSend(bytes.data, bytes.bytes(), ncclUint8, peer, comm_, stream);
      for (const auto& [peer, bytes] : receives)
        ncclRecv(bytes.data, bytes.bytes(), ncclUint8, peer, comm_, stream);
      return ncclGroupEnd();
    });
  }

  void reserve(std::int64_t bytes) override {
    if (received_.defined() && received_.count < bytes) received_ = kernels_.allocate(DType::byte, bytes);
  }

  [[nodiscard]] std::string_view name() const override { return "NCCL"; }
  [[nodiscard]] std::int64_t scratch_bytes() const override { return received_.held_bytes(); }

 private:
  void end(bool healthy) {
    if (comm_ != nullptr)
      ended_ = end_in_background(std::exchange(comm_, nullptr), kernels_.device(), healthy);
  }

  void close(bool healthy) {
    watcher_ = nullptr;
    end(healthy);
    if (ended_.valid()) ended_.wait_for(std::chrono::seconds(2 * kSecondsToEnd));
  }

  /// Returns once NCCL has put the call's kernels on their stream, not once they have run.
  void call(c10::function_ref<ncclResult_t()> start) {
    std::unique_lock lock(mutex_);
    team_.watchdog().check();  // after a fault there is no communicator
    ncclResult_t state = start();
    for (double polled = seconds_now(); state == ncclInProgress;) {
      lock.unlock();
      std::this_thread::yield();
      if (seconds_now() - polled > 0.05) {
        polled = seconds_now();
        team_.watchdog().poll();
      }
      lock.lock();
      team_.watchdog().check();
      ncclCommGetAsyncError(comm_, &state);
    }
    if (state == ncclSuccess) return;
    const std::string symptom = describe(state);
    lock.unlock();
    team_.watchdog().blame(symptom);
  }

  void launch(c10::function_ref<ncclResult_t(cudaStream_t)> start) {
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(kernels_.device().index());
    call([&] { return start(stream); });
    const std::scoped_lock lock(mutex_);
    latest_->record(stream);
    launched_since_ = true;
  }

  [[nodiscard]] std::string describe(ncclResult_t state) const {
    return text("NCCL reports {} ({}). NCCL_DEBUG=WARN tells more.", ncclGetErrorString(state),
                ncclGetLastError(comm_));
  }

  /// The host may be waiting where we cannot see it, as in `loss.item()`, for a kernel that spins
  /// on a dead peer. Only an abort ends that kernel.
  void watch() noexcept {
    std::unique_lock lock(mutex_);
    if (comm_ == nullptr) return;
    try {
      c10::cuda::set_device(kernels_.device().index());
      if (team_.watchdog().failed()) return end(false);
      ncclResult_t state = ncclSuccess;
      ncclCommGetAsyncError(comm_, &state);
      // A dead peer shows here first, so the hub gets three seconds to name it.
      if ((state != ncclSuccess && state != ncclInProgress) && ++broken_ticks_ > 30) {
        team_.watchdog().fail_without_waiting("could not communicate: " + describe(state));
      }
      if (!watched_->query()) {
        team_.watchdog().still_waiting();
      } else if (std::exchange(launched_since_, false)) {
        std::swap(watched_, latest_);
      }
    } catch (const c10::Error& error) {
      team_.watchdog().fail_without_waiting(text("lost its GPU: {}", error.what_without_backtrace()));
      end(false);
    }
  }

  Team team_;
  Kernels& kernels_;
  View received_;
  std::mutex mutex_;
  ncclComm_t comm_ = nullptr;
  std::future<void> ended_;
  std::unique_ptr<c10::Event> latest_ = std::make_unique<c10::Event>(c10::kCUDA);
  std::unique_ptr<c10::Event> watched_ = std::make_unique<c10::Event>(c10::kCUDA);
  bool launched_since_ = false;
  int broken_ticks_ = 0;
  std::shared_ptr<void> watcher_;
};

}  // namespace

std::unique_ptr<Group> nccl_group(const Team& team, Kernels& kernels, const GroupOptions& options) {
  return std::make_unique<NcclGroup>(team, kernels, options);
}

}  // namespace shardline
