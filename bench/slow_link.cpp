// Each collective sleeps for as long as its bytes would take, which leaves the cores to compute as a network
// card would.
#include "bench/slow_link.h"

#include <thread>

#include "engine/backend/backends.h"
#include "engine/world/job.h"
#include "shardline/world.h"

namespace shardline {
namespace {

class SlowGroup final : public Group {
 public:
  SlowGroup(std::unique_ptr<Group> fast, double seconds_per_byte)
      : fast_(std::move(fast)), seconds_per_byte_(seconds_per_byte) {}

  void reduce_scatter(const View& whole, const Sum& sum) override {
    (travel(whole), fast_->reduce_scatter(whole, sum));
  }
  void all_gather(const View& whole) override { (travel(whole), fast_->all_gather(whole)); }
  void broadcast(const View& bytes) override { fast_->broadcast(bytes); }
  void all_reduce(const View& values, std::int64_t maxima) override { fast_->all_reduce(values, maxima); }
  void all_to_all(const std::vector<Transfer>& sends, const std::vector<Transfer>& receives) override {
    fast_->all_to_all(sends, receives);
  }
  [[nodiscard]] std::string_view name() const override { return "a simulated link"; }
  [[nodiscard]] std::int64_t scratch_bytes() const override { return fast_->scratch_bytes(); }

 private:
  void travel(const View& whole) const {
    std::this_thread::sleep_for(
        std::chrono::duration<double>(seconds_per_byte_ * static_cast<double>(whole.bytes())));
  }

  std::unique_ptr<Group> fast_;
  double seconds_per_byte_;
};

/// Fetching weights and offloading take as long as they would on the link, which carries both ways at once.
class SlowMapper final : public Mapper {
 public:
  SlowMapper(double seconds_per_byte, bool offloaded)
      : seconds_per_byte_(seconds_per_byte), offloaded_(offloaded) {}

  [[nodiscard]] std::int64_t granularity() const override { return fast_->granularity(); }
  Descriptor create(std::int64_t bytes) override { return fast_->create(bytes); }
  View map(const std::vector<Piece>& pieces, Access access) override {
    View view = fast_->map(pieces, access);
    view.offloaded = offloaded_;
    return view;
  }
  void copy(const View& to, const View& from) override {
    const auto arrival = std::chrono::steady_clock::now() +
                         std::chrono::duration<double>(seconds_per_byte_ * static_cast<double>(from.bytes()));
    fast_->copy(to, from);
    std::this_thread::sleep_until(arrival);
  }

 private:
  std::unique_ptr<Mapper> fast_ = host_mapper();
  double seconds_per_byte_;
  bool offloaded_;
};

class SlowBackend final : public Backend {
 public:
  SlowBackend(std::shared_ptr<Backend> fast, double seconds_per_byte, double fetch_seconds_per_byte)
      : fast_(std::move(fast)),
        seconds_per_byte_(seconds_per_byte),
        fetch_seconds_per_byte_(fetch_seconds_per_byte) {}

  [[nodiscard]] c10::DeviceType type() const override { return fast_->type(); }
  [[nodiscard]] std::vector<std::string> visible_devices() const override { return {}; }
  std::unique_ptr<Streams> make_streams(c10::Device device, Watchdog& watchdog) override {
    return fast_->make_streams(device, watchdog);
  }
  std::unique_ptr<Kernels> make_kernels(c10::Device device, int rank) override {
    return fast_->make_kernels(device, rank);
  }
  std::unique_ptr<Group> make_group(const Team& team, Kernels& kernels,
                                    const GroupOptions& options) override {
    return std::make_unique<SlowGroup>(fast_->make_group(team, kernels, options), seconds_per_byte_);
  }
  std::unique_ptr<Mapper> make_mapper(c10::Device /*device*/, bool offloaded) override {
    return std::make_unique<SlowMapper>(fetch_seconds_per_byte_, offloaded);
  }
  [[nodiscard]] bool can_offload() const override { return true; }
  std::shared_ptr<void> expect_gradients(const std::vector<std::int64_t>& sizes) override {
    return fast_->expect_gradients(sizes);
  }

 private:
  std::shared_ptr<Backend> fast_;
  double seconds_per_byte_;
  double fetch_seconds_per_byte_;
};

}  // namespace
}  // namespace shardline

void simulate_link(double seconds_per_byte, double fetch_seconds_per_byte) {
  using namespace shardline;
  const bool real = seconds_per_byte == 0 && fetch_seconds_per_byte == 0;
  World::from_environment().job()->backend =
      real ? cpu_backend()
           : std::make_shared<SlowBackend>(cpu_backend(), seconds_per_byte, fetch_seconds_per_byte);
}
