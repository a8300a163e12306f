// A simulated accelerator, on which the unchanged engine trains.
//
// Operators run at once on host memory, but each access is stamped with its stream's vector clock.
// So a missing wait, or memory freed while another stream may use it, is reported on every run.
// The device is as slow as it is allowed to be: nothing is done until the host has waited for it.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <functional>
#include <string>
#include <vector>

#include "engine/backend/backend.h"

namespace sim {

constexpr int kDevices = 4;
constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;

/// Registers the device with LibTorch. It must precede the process's first backward.
std::shared_ptr<shardline::Backend> install();

inline c10::Device device(int index) { return {kType, static_cast<c10::DeviceIndex>(index)}; }
c10::Device current_device();
c10::Stream new_stream(c10::Device device);

/// Returns the races found since the last call.
std::vector<std::string> take_races();
/// How often the host has waited for the device.
std::int64_t host_waits();
/// Kernels that have run on `device`.
std::int64_t launches(c10::Device device);
std::int64_t allocations();
std::int64_t allocated_bytes();
/// Allocating more than this on one device throws c10::OutOfMemoryError.
void set_capacity(std::int64_t bytes);
/// How often a kernel, and not a copy engine, has used shared weights or offloaded memory where they are.
std::int64_t slow_accesses();
/// The host memory that the back end reports, and whether ranks can map each other's device memory.
void set_host_memory(std::int64_t bytes);
void set_peer_access(bool available);

// For the simulator's own files.

/// For each stream of each device, the last of its kernels that is known to come before.
constexpr int kStreamsPerDevice = 8;
using Clock = std::array<std::int64_t, std::size_t{kDevices} * kStreamsPerDevice>;
/// The current stream's. A collective merges those of all ranks.
Clock& clock_of(c10::Device device);
/// Counts memory against the device's capacity, or gives it back.
void charge(c10::Device device, std::int64_t bytes);

std::unique_ptr<shardline::Mapper> make_mapper(c10::Device device, bool offloaded);
std::int64_t host_memory();
/// Checks an access against those of all processes. False if the memory is no mapper's.
bool access_mapped(const char* begin, const char* end, bool writes, const std::string& kernel, int stream,
                   const Clock& clock);

/// Counts a kernel on the device's current stream, whose accesses follow.
void begin_kernel(c10::Device device, std::string name);
void access(const void* data, std::int64_t bytes, bool writes);
void synchronize(c10::Device device);
/// Runs `effect` once the host has waited for the present kernel.
void on_completion(std::function<void()> effect);
void report_race(std::string description);
void record_stream(const void* data, c10::Stream stream);
c10::Allocator* allocator();
void register_runtime();
void register_operators();
/// A CPU tensor on the same memory.
at::Tensor on_host(const at::Tensor& tensor);

}  // namespace sim
