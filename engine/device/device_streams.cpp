#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <array>
#include <mutex>

#include "engine/device/streams.h"

namespace shardline {
namespace {

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

/// The flag that asks for timing was renamed after torch 2.11.
template <class Flag = c10::EventFlag>
constexpr Flag timing_flag() {
  if constexpr (requires { Flag::TIMING; }) {
    return Flag::TIMING;
  } else {
    return Flag::BACKEND_DEFAULT;
  }
}

/// The engine's own streams. Each is taken from torch's pool when its lane is first used.
class OwnStreams {
 public:
  explicit OwnStreams(c10::Device device) : device_(device) {}

  c10::Stream operator[](Lane lane) {
    if (lane == Lane::compute) return current_stream(device_);
    const std::scoped_lock lock(mutex_);
    std::optional<c10::Stream>& stream = streams_.at(static_cast<std::size_t>(lane));
    // High priority, so that a collective is scheduled ahead of the compute it should hide behind.
    if (!stream) stream = c10::impl::VirtualGuardImpl(device_.type()).getStreamFromGlobalPool(device_, true);
    return *stream;
  }

  void synchronize() {
    for (const std::optional<c10::Stream>& stream : streams_) {
      if (stream) stream->synchronize();
    }
  }

 private:
  c10::Device device_;
  std::mutex mutex_;
  std::array<std::optional<c10::Stream>, kLanes> streams_;
};

class DeviceEvent final : public Event {
 public:
  DeviceEvent(std::shared_ptr<OwnStreams> lanes, c10::DeviceType type, bool timed)
      : lanes_(std::move(lanes)), event_(type, timed ? timing_flag() : c10::EventFlag::PYTORCH_DEFAULT) {}

  void record(Lane lane) override {
    const c10::Stream stream = (*lanes_)[lane];
    const std::scoped_lock lock(mutex_);
    event_.record(stream);
    follower_ = stream;
  }

  void block(Lane lane) override {
    const c10::Stream stream = (*lanes_)[lane];
    const std::scoped_lock lock(mutex_);
    if (follower_ == stream) return;
    event_.block(stream);
    follower_ = stream;
  }

  [[nodiscard]] bool done() const override { return event_.query(); }
  void synchronize() override { event_.synchronize(); }

  [[nodiscard]] double milliseconds_until(const Event& later) const override {
    return event_.elapsedTime(dynamic_cast<const DeviceEvent&>(later).event_);
  }

 private:
  std::shared_ptr<OwnStreams> lanes_;
  c10::Event event_;
  /// A stream that is behind the point already, and needs no further call to the driver.
  std::optional<c10::Stream> follower_;
  std::mutex mutex_;
};

class DeviceStreams final : public Streams {
 public:
  DeviceStreams(c10::Device device, Waiter waiter)
      : waiter_(std::move(waiter)),
        lanes_(std::make_shared<OwnStreams>(device)),
        compute_(current_stream(device)),
        handover_(device.type()) {}

  std::unique_ptr<Event> make_event(bool timed) override {
    return std::make_unique<DeviceEvent>(lanes_, compute_.device_type(), timed);
  }

  void enqueue(Lane lane, std::function<void()> work) override {
    const c10::StreamGuard on_lane((*lanes_)[lane]);
    work();
  }

  void note_use(const c10::DataPtr& memory) override {
    c10::impl::VirtualGuardImpl(compute_.device_type())
        .recordDataPtrOnStream(memory, (*lanes_)[Lane::compute]);
  }

  void follow() override {
    const c10::Stream current = (*lanes_)[Lane::compute];
    if (current == compute_) return;
    handover_.record(compute_);
    // Hooks and step() may run on different streams, and they write the same buckets.
    handover_.block(current);
    compute_ = current;
  }

  void drain() noexcept override {
    try {
      // The allocator knows only the stream that memory was allocated on, and reuses it at once.
      waiter_([lanes = lanes_, compute = compute_] {
        lanes->synchronize();
        compute.synchronize();
      });
    } catch (const c10::Error&) {
      return;  // the device has failed or the process is ending, so nothing runs any more
    }
  }

 private:
  Waiter waiter_;
  std::shared_ptr<OwnStreams> lanes_;
  c10::Stream compute_;
  c10::Event handover_;
};

}  // namespace

std::unique_ptr<Streams> device_streams(c10::Device device, Waiter waiter) {
  return std::make_unique<DeviceStreams>(device, std::move(waiter));
}

}  // namespace shardline
