// The lanes of a rank, and the events that order them.
#pragma once

#include <c10/core/Allocator.h>

#include <cstdint>
#include <functional>
#include <memory>

namespace shardline {

/// `compute` is whichever stream is current for the caller. The others are the engine's own: for collectives,
/// for copies into the device's memory, and for copies out of it.
enum class Lane : std::uint8_t { compute, comm, upload, download };
constexpr std::size_t kLanes = 4;

/// A point in a lane. It can be recorded again, and counts as done before it is first recorded.
class Event {
 public:
  virtual ~Event() = default;
  virtual void record(Lane lane) = 0;
  /// Holds back `lane`'s later work until the point is reached.
  virtual void block(Lane lane) = 0;
  [[nodiscard]] virtual bool done() const = 0;
  /// Holds back the host.
  virtual void synchronize() = 0;
  /// For timed events that are both done.
  [[nodiscard]] virtual double milliseconds_until(const Event& later) const = 0;
};

class Streams {
 public:
  virtual ~Streams() = default;
  virtual std::unique_ptr<Event> make_event(bool timed) = 0;
  /// Puts `work` on one of the engine's lanes. It may run later, on another thread.
  virtual void enqueue(Lane lane, std::function<void()> work) = 0;
  /// Tells the allocator that compute uses `memory`, which another stream may have allocated.
  virtual void note_use(const c10::DataPtr& memory) = 0;
  /// Makes the caller's stream the compute lane, after all that the previous one was given.
  virtual void follow() = 0;
  /// Waits on the host until all lanes are idle.
  virtual void drain() noexcept = 0;
};

/// The CPU: compute is the calling thread, and each other lane a worker. `poll` is called during and after
/// each wait, and may throw to end it.
std::unique_ptr<Streams> thread_streams(std::function<void()> poll);

/// Any accelerator that LibTorch knows, through its generic streams and events. `waiter` runs the waits of
/// drain(), and may leave them.
using Waiter = std::function<void(std::function<void()>)>;
std::unique_ptr<Streams> device_streams(
    c10::Device device, Waiter waiter = [](const std::function<void()>& wait) { wait(); });

}  // namespace shardline
