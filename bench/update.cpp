// The one-pass update against ATen's fused AdamW and against the memory's own speed.
#include "bench/race.h"
#include "engine/world/job.h"

namespace {

using namespace shardline;

template <class T>
View on_device(const T& value) {
  const View host = View::allocate(c10::kCPU, DType::byte, sizeof value);
  *host.get<T>() = value;
  return View::of(host.tensor().to(world().device()));
}

/// The update's reads and writes, with no arithmetic to speak of.
void stream(float* __restrict w, float* __restrict m, float* __restrict v, const float* __restrict g,
            std::int64_t count) {
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) {
    w[i] *= 1 + 0x1p-23F;
    m[i] = g[i] - m[i];
    v[i] *= 1 + 0x1p-23F;
  }
}

void update(benchmark::State& state, DType dtype) {
  const bool cpu = world().device().is_cpu();
  const std::int64_t count = cpu ? 1 << 24 : 1 << 28;
  const auto kernels = world().job()->backend->make_kernels(world().device(), world().rank());
  const auto random = [&](DType type) { return kernels->allocate(type, count).tensor().uniform_(0.5, 1); };
  const std::array tensors{random(DType::f32), random(DType::f32), random(DType::f32), random(DType::f32)};
  const auto& [w, g, m, v] = tensors;
  const torch::Tensor narrow = dtype == DType::f32 ? w : random(dtype);
  const kernels::Coefficients<double> c{1, 0, 0.999999, 1e-4, 0.9, 0.1, 0.999, 0.001, 1, 1e-8, 0, 0, true, 1};
  const UpdateOperands operands{View::of(narrow), dtype == DType::f32 ? View() : kernels->zeros(dtype, count),
                                View::of(g),      View::of(m),
                                View::of(v),      on_device(kernels::Segment{count, 0}),
                                on_device(c)};
  const torch::Tensor one = torch::ones({}, w.options());
  const auto aten = [&] {
    g.mul_(one);
    at::_fused_adamw_({w}, {g}, {m}, {v}, {}, {one}, 1e-4, 0.9, 0.999, 0.01, 1e-8, false, false);
    if (dtype != DType::f32) narrow.copy_(w);
  };
  const auto plain = [&] {
    if (cpu) {
      return stream(w.data_ptr<float>(), m.data_ptr<float>(), v.data_ptr<float>(), g.data_ptr<float>(),
                    count);
    }
    m.copy_(g);
  };
  const auto moment = [&] { return kernels->zeros(DType::byte, kernels::moment_bytes(dtype, count, true)); };
  UpdateOperands small = operands;
  small.small = true;
  small.gradients = View::of(random(DType::bf16));
  small.first = moment();
  small.second = moment();
  auto ms = race(state, {{"ours", [&] { kernels->update(operands); }},
                         {"small", [&] { kernels->update(small); }},
                         {"aten", aten},
                         {"plain", plain}});
  state.counters["small_over_32_bits"] = ms["small"] / ms["ours"];
  state.counters["speedup_over_aten"] = ms["aten"] / ms["ours"];
  // Both of our formats move 28 bytes for each element, as the loop does. A copy moves 8.
  state.counters["share_of_bandwidth"] = 28 / ms["ours"] / ((cpu ? 28 : 8) / ms["plain"]);
  state.counters["GB_per_s"] = 28e-6 * static_cast<double>(count) / ms["ours"];
}

void update_fp32(benchmark::State& state) { update(state, DType::f32); }
void update_bf16(benchmark::State& state) { update(state, DType::bf16); }
RACE(update_fp32, 21);
RACE(update_bf16, 21);

}  // namespace
