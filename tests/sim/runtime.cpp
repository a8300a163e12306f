// The simulator's devices, streams, events and memory.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <set>

#include "engine/util/clock.h"
#include "engine/util/text.h"
#include "tests/sim/accelerator.h"

namespace sim {
namespace {

using shardline::text;

void merge(Clock& into, const Clock& from) {
  for (std::size_t s = 0; s < into.size(); ++s) into[s] = std::max(into[s], from[s]);
}

struct Kernel {
  int stream = 0;
  std::int64_t tick = 0;
  std::string name;
};

struct Access {
  const char* begin;
  const char* end;
  bool writes;
  Kernel kernel;
};

struct Allocation {
  std::int64_t bytes;
  int stream;
  std::vector<Access> accesses;
  std::set<int> recorded;
};

struct State {
  std::recursive_mutex mutex;
  std::array<Clock, Clock().size()> streams{};
  Clock host{};
  std::map<const char*, Allocation> memory;
  std::vector<std::pair<Kernel, std::function<void()>>> effects;
  std::vector<std::string> races;
  std::array<std::int64_t, kDevices> used{};
  std::array<std::int64_t, kDevices> launches{};
  std::array<int, kDevices> streams_made{};
  std::int64_t capacity = INT64_MAX;
  std::int64_t host_waits = 0;
  std::int64_t allocations = 0;
};

State& state() {
  static auto* const instance = new State;
  return *instance;
}

thread_local c10::DeviceIndex current_index = 0;
thread_local std::array<c10::StreamId, kDevices> current_ids{};
thread_local Kernel current_kernel;

c10::Device resolved(c10::Device d) { return d.has_index() ? d : current_device(); }
int slot_of(c10::Stream stream) {
  return stream.device_index() * kStreamsPerDevice + static_cast<int>(stream.id());
}
c10::Stream stream_with(c10::Device d, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, resolved(d), id);
}
c10::Stream current_stream(c10::Device d) { return stream_with(d, current_ids.at(resolved(d).index())); }

std::string describe(const Kernel& kernel) {
  return text("{} on stream {}", kernel.name, kernel.stream % kStreamsPerDevice);
}

void host_waits_for(const Clock& clock) {
  const std::scoped_lock lock(state().mutex);
  ++state().host_waits;
  merge(state().host, clock);
  for (auto& [kernel, effect] : std::exchange(state().effects, {})) {
    if (state().host[kernel.stream] >= kernel.tick) {
      effect();
    } else {
      state().effects.emplace_back(kernel, effect);
    }
  }
}

Allocation& allocation_at(const char* address) {
  const auto found = std::make_reverse_iterator(state().memory.upper_bound(address));
  TORCH_CHECK(found != state().memory.rend() && address < found->first + found->second.bytes,
              "a kernel was given memory that is not the device's, or has been freed");
  return found->second;
}

/// A caching allocator hands freed memory to the next kernel of the stream that it was allocated on.
void release(void* data) {
  const std::scoped_lock lock(state().mutex);
  const auto node = state().memory.extract(static_cast<const char*>(data));
  const Allocation& freed = node.mapped();
  Clock known = state().streams[freed.stream];
  merge(known, state().host);
  for (const int stream : freed.recorded) merge(known, state().streams[stream]);
  for (const Access& access : freed.accesses) {
    if (known[access.kernel.stream] >= access.kernel.tick) continue;
    report_race("memory was freed while " + describe(access.kernel) + " may still use it");
    break;
  }
  state().used.at(freed.stream / kStreamsPerDevice) -= freed.bytes;
  ::operator delete(data, std::align_val_t{64});
}

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(std::size_t size) override {
    const auto bytes = static_cast<std::int64_t>(size);
    if (bytes == 0) return {nullptr, current_device()};
    const std::scoped_lock lock(state().mutex);
    charge(current_device(), bytes);
    ++state().allocations;
    void* data = ::operator new(size, std::align_val_t{64});
    std::memset(data, 0xff, size);  // NaN in every format, so that stale memory shows
    state().memory[static_cast<const char*>(data)] = {
        bytes, slot_of(current_stream(current_device())), {}, {}};
    return {data, data, &release, current_device()};
  }
  void copy_data(void* to, const void* from, std::size_t count) const override {
    default_copy_data(to, from, count);
  }
};

struct Event {
  Clock clock{};
  double seconds = 0;
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  [[nodiscard]] c10::DeviceType type() const override { return kType; }
  [[nodiscard]] c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  [[nodiscard]] c10::Device getDevice() const override { return current_device(); }
  void uncheckedSetDevice(c10::Device d) const noexcept override { current_index = d.index(); }
  void setDevice(c10::Device d) const override {
    TORCH_CHECK(d.index() < kDevices, "invalid device ordinal");
    if (d.has_index()) current_index = d.index();
  }
  [[nodiscard]] c10::Device exchangeDevice(c10::Device d) const override {
    const c10::Device before = current_device();
    setDevice(d);
    return before;
  }

  [[nodiscard]] c10::Stream getStream(c10::Device d) const override { return current_stream(d); }
  [[nodiscard]] c10::Stream getDefaultStream(c10::Device d) const override { return stream_with(d, 0); }
  [[nodiscard]] c10::Stream getStreamFromGlobalPool(c10::Device d, bool /*urgent*/) const override {
    return new_stream(d);
  }
  [[nodiscard]] c10::Stream exchangeStream(c10::Stream s) const override {
    return stream_with(s.device(), std::exchange(current_ids.at(s.device_index()), s.id()));
  }
  void synchronizeStream(const c10::Stream& s) const override { host_waits_for(state().streams[slot_of(s)]); }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& s) const override {
    record_stream(data.get(), s);
  }

  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void record(void** event, const c10::Stream& s, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    const std::scoped_lock lock(state().mutex);
    if (*event == nullptr) *event = new Event;
    ++state().streams[slot_of(s)][slot_of(s)];  // even an idle stream takes a moment to get there
    *static_cast<Event*>(*event) = {state().streams[slot_of(s)], shardline::seconds_now()};
  }
  void block(void* event, const c10::Stream& s) const override {
    const std::scoped_lock lock(state().mutex);
    merge(state().streams[slot_of(s)], static_cast<Event*>(event)->clock);
  }
  bool queryEvent(void* event) const override {
    const std::scoped_lock lock(state().mutex);
    return std::ranges::equal(static_cast<Event*>(event)->clock, state().host, std::less_equal());
  }
  void synchronizeEvent(void* event) const override { host_waits_for(static_cast<Event*>(event)->clock); }
  double elapsedTime(void* from, void* to, c10::DeviceIndex /*index*/) const override {
    TORCH_CHECK(queryEvent(from) && queryEvent(to), "both events must be done before they are timed");
    return 1e3 * (static_cast<Event*>(to)->seconds - static_cast<Event*>(from)->seconds);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  [[nodiscard]] bool isBuilt() const override { return true; }
  [[nodiscard]] bool isAvailable() const override { return true; }
  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  bool isPinnedPtr(const void* /*data*/) const override { return false; }
};

}  // namespace

c10::Device current_device() { return device(current_index); }

c10::Stream new_stream(c10::Device d) {
  const std::scoped_lock lock(state().mutex);
  return stream_with(d, 1 + state().streams_made.at(resolved(d).index())++ % (kStreamsPerDevice - 1));
}

void begin_kernel(c10::Device d, std::string name) {
  const std::scoped_lock lock(state().mutex);
  const int slot = slot_of(current_stream(d));
  merge(state().streams[slot], state().host);
  current_kernel = {slot, ++state().streams[slot][slot], std::move(name)};
  ++state().launches.at(resolved(d).index());
}

void access(const void* data, std::int64_t bytes, bool writes) {
  if (data == nullptr || bytes == 0) return;
  const std::scoped_lock lock(state().mutex);
  const Access now{static_cast<const char*>(data), static_cast<const char*>(data) + bytes, writes,
                   current_kernel};
  const Clock& clock = state().streams[now.kernel.stream];
  if (access_mapped(now.begin, now.end, writes, now.kernel.name, now.kernel.stream, clock)) return;
  Allocation& allocation = allocation_at(now.begin);
  TORCH_CHECK(&allocation == &allocation_at(now.end - 1), now.kernel.name, " reaches past its allocation");
  std::erase_if(allocation.accesses, [&](const Access& old) {
    if (old.end <= now.begin || now.end <= old.begin) return false;
    const bool ordered = clock[old.kernel.stream] >= old.kernel.tick;
    if (!ordered && (old.writes || writes)) {
      report_race(describe(now.kernel) + " did not wait for " + describe(old.kernel));
    }
    // Whatever would race with an access that this one covers and follows, races with this one.
    return ordered && now.begin <= old.begin && old.end <= now.end && (writes || !old.writes);
  });
  allocation.accesses.push_back(now);
}

Clock& clock_of(c10::Device d) { return state().streams[slot_of(current_stream(d))]; }

void charge(c10::Device d, std::int64_t bytes) {
  const std::scoped_lock lock(state().mutex);
  std::int64_t& used = state().used.at(d.index());
  TORCH_CHECK_WITH(OutOfMemoryError, bytes < 0 || bytes <= state().capacity - used,
                   "the simulated device is out of memory");
  used += bytes;
}

void synchronize(c10::Device d) { host_waits_for(state().streams[slot_of(current_stream(d))]); }

void on_completion(std::function<void()> effect) {
  const std::scoped_lock lock(state().mutex);
  state().effects.emplace_back(current_kernel, std::move(effect));
}

void report_race(std::string description) {
  const std::scoped_lock lock(state().mutex);
  if (state().races.size() < 5) state().races.push_back(std::move(description));
}

void record_stream(const void* data, c10::Stream stream) {
  const std::scoped_lock lock(state().mutex);
  if (data != nullptr) allocation_at(static_cast<const char*>(data)).recorded.insert(slot_of(stream));
}

std::vector<std::string> take_races() {
  const std::scoped_lock lock(state().mutex);
  return std::exchange(state().races, {});
}

std::int64_t host_waits() { return state().host_waits; }
std::int64_t launches(c10::Device d) { return state().launches.at(d.index()); }
std::int64_t allocations() { return state().allocations; }
std::int64_t allocated_bytes() { return state().used.at(current_index); }
void set_capacity(std::int64_t bytes) { state().capacity = bytes; }

c10::Allocator* allocator() {
  static auto* const instance = new Allocator;
  return instance;
}

void register_runtime() {
  c10::register_privateuse1_backend("sim");
  c10::SetAllocator(kType, allocator());
  static const c10::impl::DeviceGuardImplRegistrar registrar(kType, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

}  // namespace sim
