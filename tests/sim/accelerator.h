// A simulated accelerator, on which the unchanged engine trains.
//
// Operators run at once on host memory, but each access is stamped with its stream's vector clock.
// So a missing wait, or memory freed while another stream may use it, is reported on every run.
// The device is as slow as it is allowed to be: nothing is done until the host has waited for it.
#pragma once

#include <ATen/core/Tensor.h>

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

// For the simulator's own files.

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
