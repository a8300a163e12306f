// Gloo's own reduce-scatter sends as much as an all-reduce, and its all-gather goes through a
// temporary. Sending each rank its piece directly moves (N-1)/N of the bytes, into place.
#include <pthread.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <future>

#include "engine/comm/group.h"
#include "engine/util/environment.h"
#include "engine/util/failure.h"
#include "engine/util/sigpipe.h"
#include "engine/util/text.h"
#include "kernels/cpu/kernels.h"

namespace shardline {
namespace {

using Gloo = c10d::ProcessGroupGloo;

/// Gloo's I/O thread spins while a sender holds a connection's lock, so it must not preempt the sender when
/// it wakes. Under SCHED_BATCH it does not. It inherits that policy from the thread that calls this, which
/// should therefore be a temporary one.
auto make_device(const std::string& address) {
  const sched_param priority{};
  ::pthread_setschedparam(::pthread_self(), SCHED_BATCH, &priority);
  const auto interfaces = process_variable("GLOO_SOCKET_IFNAME");
  return interfaces ? Gloo::createDeviceForInterface(split_at(*interfaces, ',').front())
                    : Gloo::createDeviceForHostname(address);
}

c10::intrusive_ptr<c10d::Backend> connect(const Team& team, const Network& network,
                                          const std::string& prefix) {
  auto options = Gloo::Options::create(std::chrono::seconds(60));
  options->threads = 1;  // idle: sends and receives do not use them
  options->devices.push_back(std::async(std::launch::async, make_device, network.address).get());
  const auto store = c10::make_intrusive<c10d::PrefixStore>(prefix, network.store);
  return c10::make_intrusive<Gloo>(store, team.rank(), team.size(), options);
}

class GlooGroup final : public Group {
 public:
  GlooGroup(const Team& team, const GroupOptions& options)
      : team_(team), received_(View::allocate(c10::kCPU, DType::byte, options.largest_bytes)) {
    const std::string prefix = "gloo-" + team.broadcast(options.start_up(), random_token());
    guarded([&] { gloo_ = connect(team, options.network, prefix); });
    aborter_ = team.watchdog().on_tick([this] {
      if (!team_.watchdog().failed()) return;
      const std::scoped_lock lock(mutex_);
      for (const auto& work : under_way_) work->abort();
    });
  }

  void reduce_scatter(const View& whole, const Sum& sum) override {
    const View received = received_.part(0, whole.bytes()).as(whole.dtype);
    exchange([&](int peer) { return whole.shard(peer, team_.size()); },
             [&](int peer) { return received.shard(peer, team_.size()); });
    const Pieces pieces{team_.size(), team_.rank(), whole.shard(team_.rank(), team_.size()), received,
                        sum.shard.count};
    kernels::cpu::accumulate(accumulate_args(sum, pieces));
  }

  void all_gather(const View& whole) override {
    exchange([&](int /*peer*/) { return whole.shard(team_.rank(), team_.size()); },
             [&](int peer) { return whole.shard(peer, team_.size()); });
  }

  void broadcast(const View& bytes) override {
    exchange([&](int /*peer*/) { return team_.rank() == 0 ? bytes : View(); },
             [&](int peer) { return peer == 0 ? bytes : View(); });
  }

  void all_reduce(const View& values, std::int64_t maxima) override {
    all_reduce_by_gather(*this, team_, values, maxima);
  }

  void all_to_all(const std::vector<Transfer>& sends, const std::vector<Transfer>& receives) override {
    team_.watchdog().check();
    guarded([&] {
      std::unique_lock lock(mutex_);
      for (const auto& [peer, bytes] : receives) {
        std::vector tensors{bytes.as(DType::byte).tensor()};
        under_way_.push_back(gloo_->recv(tensors, peer, 0));
      }
      for (const auto& [peer, bytes] : sends) {
        std::vector tensors{bytes.as(DType::byte).tensor()};
        under_way_.push_back(gloo_->send(tensors, peer, 0));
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

  void reserve(std::int64_t bytes) override {
    if (received_.count < bytes) received_ = View::allocate(c10::kCPU, DType::byte, bytes);
  }

  [[nodiscard]] std::string_view name() const override { return "Gloo"; }
  [[nodiscard]] std::int64_t scratch_bytes() const override { return received_.held_bytes(); }

 private:
  /// Gloo's errors name an address at best, so the watchdog is asked for the rank.
  template <class Work>
  void guarded(const Work& work) {
    try {
      const SigpipeBlock block;
      work();
    } catch (const std::exception&) {
      team_.watchdog().blame(Failure::current().message);
    }
  }

  void exchange(c10::function_ref<View(int)> outgoing, c10::function_ref<View(int)> incoming) {
    std::vector<Transfer> sends;
    std::vector<Transfer> receives;
    // Each rank starts with its own neighbour, so that no rank is everyone's first.
    for (int n = 1; n < team_.size(); ++n) {
      const int to = (team_.rank() + n) % team_.size();
      const int from = (team_.rank() + team_.size() - n) % team_.size();
      if (View bytes = outgoing(to); bytes.count > 0) sends.push_back({to, std::move(bytes)});
      if (View bytes = incoming(from); bytes.count > 0) receives.push_back({from, std::move(bytes)});
    }
    all_to_all(sends, receives);
  }

  Team team_;
  View received_;
  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::mutex mutex_;
  std::vector<c10::intrusive_ptr<c10d::Work>> under_way_;
  std::shared_ptr<void> aborter_;
};

}  // namespace

std::unique_ptr<Group> gloo_group(const Team& team, const GroupOptions& options) {
  return std::make_unique<GlooGroup>(team, options);
}

}  // namespace shardline
