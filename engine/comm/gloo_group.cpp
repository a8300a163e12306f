// Gloo's own reduce-scatter sends as much as an all-reduce, and its all-gather goes through a
// temporary. Sending each rank its piece directly moves (N-1)/N of the bytes, into place.
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "engine/comm/group.h"
#include "engine/plan/text.h"
#include "engine/runtime/launcher.h"
#include "kernels/cpu/kernels.h"

namespace shardline {
namespace {

using Gloo = c10d::ProcessGroupGloo;

c10::intrusive_ptr<c10d::Backend> connect(Job& job) {
  auto options = Gloo::Options::create(std::chrono::seconds(60));
  options->threads = 1;  // idle: sends and receives do not use them
  const auto interfaces = process_variable("GLOO_SOCKET_IFNAME");
  options->devices.push_back(interfaces ? Gloo::createDeviceForInterface(split_at(*interfaces, ',').front())
                                        : Gloo::createDeviceForHostname(job.address));
  const auto store = c10::make_intrusive<c10d::PrefixStore>(text("gloo{}", job.groups_made++), job.store);
  return c10::make_intrusive<Gloo>(store, job.rank, job.size, options);
}

class GlooGroup final : public Group {
 public:
  GlooGroup(Job& job, const GroupOptions& options)
      : job_(job), received_(View::allocate(c10::kCPU, DType::byte, options.largest_bytes)) {
    guarded([&] { gloo_ = connect(job); });
    aborter_ = job.watchdog->on_tick([this] {
      if (!job_.watchdog->failed()) return;
      const std::scoped_lock lock(mutex_);
      for (const auto& work : under_way_) work->abort();
    });
  }

  void reduce_scatter(const View& whole, const Sum& sum) override {
    const View received = received_.part(0, whole.bytes()).as(whole.dtype);
    exchange([&](int peer) { return whole.shard(peer, job_.size); },
             [&](int peer) { return received.shard(peer, job_.size); });
    const Pieces pieces{job_.size, job_.rank, whole.shard(job_.rank, job_.size), received, sum.shard.count};
    *sum.partials.get<double>() = kernels::cpu::accumulate(accumulate_args(sum.shard, sum.add, pieces));
  }

  void all_gather(const View& whole) override {
    exchange([&](int /*peer*/) { return whole.shard(job_.rank, job_.size); },
             [&](int peer) { return whole.shard(peer, job_.size); });
  }

  void broadcast(const View& bytes) override {
    exchange([&](int /*peer*/) { return job_.rank == 0 ? bytes : View(); },
             [&](int peer) { return peer == 0 ? bytes : View(); });
  }

  [[nodiscard]] std::string_view name() const override { return "Gloo"; }
  [[nodiscard]] std::int64_t scratch_bytes() const override { return received_.held_bytes(); }

 private:
  /// Gloo's errors name an address at best, so the watchdog is asked for the rank.
  template <class Work>
  void guarded(const Work& work) {
    try {
      work();
    } catch (const std::exception&) {
      job_.watchdog->blame(Failure::current().message);
    }
  }

  void exchange(c10::function_ref<View(int)> outgoing, c10::function_ref<View(int)> incoming) {
    job_.watchdog->check();
    guarded([&] {
      std::unique_lock lock(mutex_);
      // Each rank starts with its own neighbour, so that no rank is everyone's first.
      for (int n = 1; n < job_.size; ++n) {
        const int peer = (job_.rank + job_.size - n) % job_.size;
        if (auto tensors = as_bytes(incoming(peer)); !tensors.empty()) {
          under_way_.push_back(gloo_->recv(tensors, peer, 0));
        }
      }
      for (int n = 1; n < job_.size; ++n) {
        const int peer = (job_.rank + n) % job_.size;
        if (auto tensors = as_bytes(outgoing(peer)); !tensors.empty()) {
          under_way_.push_back(gloo_->send(tensors, peer, 0));
        }
      }
      lock.unlock();
      for (const auto& work : under_way_) {
        // The watchdog decides what is too long, and aborts the wait.
        TORCH_CHECK(work->wait(std::chrono::hours(24 * 365)), "the transfer was aborted");
      }
      lock.lock();
      under_way_.clear();
    });
  }

  static std::vector<at::Tensor> as_bytes(const View& view) {
    if (view.count == 0) return {};
    return {view.as(DType::byte).tensor()};
  }

  Job& job_;
  View received_;
  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::mutex mutex_;
  std::vector<c10::intrusive_ptr<c10d::Work>> under_way_;
  std::shared_ptr<void> aborter_;
};

}  // namespace

std::unique_ptr<Group> gloo_group(Job& job, const GroupOptions& options) {
  return std::make_unique<GlooGroup>(job, options);
}

}  // namespace shardline
