#pragma once

#include "engine/comm/group.h"
#include "engine/device/mapper.h"
#include "engine/device/streams.h"
#include "engine/plan/way_out.h"
#include "engine/util/host_memory.h"

namespace shardline {

/// All that differs between kinds of device. The engine holds no other knowledge of them.
class Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual c10::DeviceType type() const = 0;
  /// The UUIDs of the devices that this process sees. Creates no context on any of them.
  [[nodiscard]] virtual std::vector<std::string> visible_devices() const = 0;

  virtual std::unique_ptr<Streams> make_streams(c10::Device device, Watchdog& watchdog) = 0;
  /// `rank` is for messages.
  virtual std::unique_ptr<Kernels> make_kernels(c10::Device device, int rank) = 0;
  virtual std::unique_ptr<Group> make_group(const Team& team, Kernels& kernels,
                                            const GroupOptions& options) = 0;
  /// For the device's own memory, or with `offloaded` for host memory that the device can address.
  virtual std::unique_ptr<Mapper> make_mapper(c10::Device device, bool offloaded) = 0;
  /// A better kind of that host memory for what several ranks map, which not every system allows. May be
  /// null.
  virtual std::unique_ptr<Mapper> make_host_sharer(c10::Device /*device*/) { return nullptr; }
  /// Whether the device has memory apart from the host's.
  [[nodiscard]] virtual bool can_offload() const { return type() != c10::kCPU; }
  /// The bytes that all ranks of this host together can still offload.
  [[nodiscard]] virtual std::int64_t offload_room() const { return available_host_memory(); }

  /// After the device has run out of memory.
  [[nodiscard]] virtual CardUse card_use(c10::Device /*device*/) const { return {}; }

  /// Hands memory that wrapping freed back to the system.
  virtual void trim_memory() {}
  /// Says that gradients of these sizes in bytes come and go in every backward, until the result is
  /// dropped. A caching allocator needs no such hint.
  virtual std::shared_ptr<void> expect_gradients(const std::vector<std::int64_t>& /*sizes*/) {
    return nullptr;
  }
  /// Ranges for the vendor's profiler.
  virtual void push_range(const char* /*name*/) {}
  virtual void pop_range() {}
};

}  // namespace shardline
