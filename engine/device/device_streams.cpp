#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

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

class DeviceEvent final : public Event {
 public:
  DeviceEvent(c10::Stream comm, bool timed)
      : comm_(comm), event_(comm.device_type(), timed ? timing_flag() : c10::EventFlag::PYTORCH_DEFAULT) {}

  void record(Lane lane) override { event_.record(stream(lane)); }
  void block(Lane lane) override { event_.block(stream(lane)); }
  [[nodiscard]] bool done() const override { return event_.query(); }
  void synchronize() override { event_.synchronize(); }

  [[nodiscard]] double milliseconds_until(const Event& later) const override {
    return event_.elapsedTime(dynamic_cast<const DeviceEvent&>(later).event_);
  }

 private:
  [[nodiscard]] c10::Stream stream(Lane lane) const {
    return lane == Lane::comm ? comm_ : current_stream(comm_.device());
  }

  c10::Stream comm_;
  c10::Event event_;
};

class DeviceStreams final : public Streams {
 public:
  // High priority, so that a collective is scheduled ahead of the compute it should hide behind.
  explicit DeviceStreams(c10::Device device)
      : comm_(c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, true)),
        compute_(current_stream(device)),
        handover_(device.type()) {}

  std::unique_ptr<Event> make_event(bool timed) override {
    return std::make_unique<DeviceEvent>(comm_, timed);
  }

  void enqueue(std::function<void()> work) override {
    const c10::StreamGuard on_comm(comm_);
    work();
  }

  void follow() override {
    const c10::Stream current = current_stream(comm_.device());
    if (current == compute_) return;
    handover_.record(compute_);
    // Hooks and step() may run on different streams, and they write the same buckets.
    handover_.block(current);
    compute_ = current;
  }

  void drain() noexcept override {
    try {
      // The allocator knows only the stream that memory was allocated on, and reuses it at once.
      comm_.synchronize();
      compute_.synchronize();
    } catch (const c10::Error&) {
      return;  // the device has failed or the process is ending, so nothing runs any more
    }
  }

 private:
  c10::Stream comm_;
  c10::Stream compute_;
  c10::Event handover_;
};

}  // namespace

std::unique_ptr<Streams> device_streams(c10::Device device) {
  return std::make_unique<DeviceStreams>(device);
}

}  // namespace shardline
