#include "engine/backend/cuda_waiter.h"

#include <cuda_runtime_api.h>

#include <future>

namespace shardline {

void CudaWaiter::operator()(std::function<void()> wait) const {
  using namespace std::chrono_literals;
  constexpr auto kPatience = 5s;  // our own communicator is aborted well within this
  static std::atomic<bool> stuck = false;
  if (stuck || job_.watchdog().inherited()) {
    static auto* const abandoned = new std::vector<std::function<void()>>;
    static std::mutex mutex;
    const std::scoped_lock lock(mutex);
    abandoned->push_back(std::move(wait));
    return;
  }
  std::packaged_task<void()> task([index = device_.index(), wait = std::move(wait)] {
    if (cudaSetDevice(index) == cudaSuccess) wait();
  });
  const std::future<void> ended = task.get_future();
  std::thread(std::move(task)).detach();
  while (ended.wait_for(50ms) != std::future_status::ready) {
    if (!job_.watchdog().failed()) continue;
    stuck = ended.wait_for(kPatience) != std::future_status::ready;
    return;
  }
}

}  // namespace shardline
