// Streams and events. Each knows the collectives that it comes after.
#include <map>

#include "engine/util/clock.h"
#include "tests/cards/driver.h"

namespace cards {
namespace {

/// A stream or an event.
struct Point {
  int card;
  int priority = 0;
  bool timed = false;
  double recorded_at = -1;
  Pending after{};
};

struct Points {
  std::mutex mutex;
  std::map<const void*, std::unique_ptr<Point>> made;
  std::map<int, Point> default_streams;
  std::map<int, Pending> on_card;
};

Points& points() {
  static auto* const all = new Points;
  return *all;
}

bool has_ended(const std::shared_future<void>& done) {
  return done.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

/// Runs `visit` under the lock. Streams are all non-blocking, as torch's are.
template <class Visit>
auto with_point(const void* handle, const Visit& visit) {
  const bool is_default = handle == nullptr || handle == cudaStreamLegacy || handle == cudaStreamPerThread;
  const int card = is_default ? current_card() : (machine(), 0);
  const std::scoped_lock lock(points().mutex);
  require(is_default || points().made.contains(handle), cudaErrorInvalidResourceHandle,
          "no such stream or event");
  Point& point =
      is_default ? points().default_streams.try_emplace(card, card).first->second : *points().made[handle];
  std::erase_if(point.after, has_ended);
  return visit(point);
}

Point copy_of(const void* handle) {
  return with_point(handle, [](const Point& point) { return point; });
}

template <class Handle>
cudaError_t create(const char* call, Handle* handle, int priority, bool timed) {
  return runtime(call, [&] {
    machine().counts.event_calls += std::is_same_v<Handle, cudaEvent_t> ? 1 : 0;
    auto point = std::make_unique<Point>(current_card(), priority, timed);
    *handle = reinterpret_cast<Handle>(point.get());
    const std::scoped_lock lock(points().mutex);
    points().made[*handle] = std::move(point);
  });
}

cudaError_t destroy(const char* call, const void* handle) {
  return runtime(call, [&] {
    machine();
    const std::scoped_lock lock(points().mutex);
    require(points().made.erase(handle) > 0, cudaErrorInvalidResourceHandle, "no such stream or event");
  });
}

int wait_for(const void* handle) {
  const Point point = copy_of(handle);
  for (const auto& done : point.after) done.wait();
  return point.card;
}

cudaError_t synchronize(const char* call, const void* handle) {
  return runtime(call, [&] { ++machine().counts.host_waits, wait_for(handle); });
}

cudaError_t query(const char* call, const void* handle) {
  bool ready = true;
  const cudaError_t code = runtime(call, [&] {
    ++machine().counts.event_calls;
    ready = copy_of(handle).after.empty();
  });
  return ready ? code : cudaErrorNotReady;
}

}  // namespace

int card_of(cudaStream_t stream) { return copy_of(stream).card; }
int catch_up(cudaStream_t stream) { return wait_for(stream); }

Pending defer(cudaStream_t stream, const std::shared_future<void>& done) {
  return with_point(stream, [&](Point& point) {
    Pending& all = points().on_card[point.card];
    std::erase_if(all, has_ended);
    all.push_back(done);
    return std::exchange(point.after, {done});
  });
}

void wait_for_card(int card) {
  std::unique_lock lock(points().mutex);
  const Pending all = points().on_card[card];
  lock.unlock();
  ++machine().counts.host_waits;
  for (const auto& done : all) done.wait();
}

}  // namespace cards

using namespace cards;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

cudaError_t cudaDeviceSynchronize() {
  return runtime(__func__, [] { wait_for_card(current_card()); });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -3, cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/, int priority) {
  return create(__func__, stream, priority, false);
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  return create(__func__, stream, 0, false);
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return destroy(__func__, stream); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return synchronize(__func__, stream); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return query(__func__, stream); }

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  return runtime(__func__, [&] { *priority = copy_of(stream).priority; });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return runtime(__func__, [&] {
    ++machine().counts.event_calls;
    const Pending more = copy_of(event).after;
    with_point(stream,
               [&](Point& point) { point.after.insert(point.after.end(), more.begin(), more.end()); });
  });
}

// No graph is ever captured: cudaStreamBeginCapture() is an unknown call.
cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus* status) {
  return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* /*id*/, cudaGraph_t* /*graph*/,
                                     const cudaGraphNode_t** /*nodes*/, const cudaGraphEdgeData** /*edges*/,
                                     std::size_t* /*count*/) {
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) { return cudaSuccess; }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return create(__func__, event, 0, (flags & cudaEventDisableTiming) == 0);
}
cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return destroy(__func__, event); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return synchronize(__func__, event); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return query(__func__, event); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return runtime(__func__, [&] {
    ++machine().counts.event_calls;
    const Point now = copy_of(stream);
    with_point(event, [&](Point& point) {
      require(point.card == now.card, cudaErrorInvalidResourceHandle,
              "the event and the stream are of different cards");
      point.after = now.after;
      point.recorded_at = shardline::seconds_now();
    });
  });
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return runtime(__func__, [&] {
    const std::array both{copy_of(start), copy_of(end)};
    for (const Point& point : both) {
      require(point.timed && point.recorded_at >= 0, cudaErrorInvalidResourceHandle, "the event has no time");
      require(point.after.empty(), cudaErrorNotReady, "the event has not been reached");
    }
    *milliseconds = static_cast<float>(1e3 * (both[1].recorded_at - both[0].recorded_at));
  });
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
