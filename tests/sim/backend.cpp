// The engine's kernels and collectives on the simulator: the CPU's, with their accesses declared.
#include <numeric>

#include "engine/util/text.h"
#include "kernels/cpu/kernels.h"
#include "kernels/math.h"
#include "tests/sim/accelerator.h"

namespace sim {
namespace {

using namespace shardline;
using kernels::size_of;

void reads(const void* data, std::int64_t bytes) { access(data, bytes, false); }
void writes(const void* data, std::int64_t bytes) { access(data, bytes, true); }

template <class T>
std::int64_t bytes_of(const T* /*array*/, std::int64_t count) {
  return count * static_cast<std::int64_t>(sizeof(T));
}

class SimulatedKernels final : public Kernels {
 public:
  using Kernels::Kernels;

 private:
  void run_pack(const kernels::PackArgs& a) override {
    begin_kernel(device(), "pack");
    reads(a.from, a.count * size_of(a.dtype));
    writes(a.to, a.padded * size_of(a.dtype));
    kernels::cpu::pack(a);
  }

  void run_accumulate(const kernels::AccumulateArgs& a, double* partials) override {
    begin_kernel(device(), "accumulate");
    for (int r = 0; r < a.pieces; ++r) {
      kernels::with_type(a.dtype,
                         [&]<class T>(T) { reads(kernels::piece_of<T>(a, r), a.count * size_of(a.dtype)); });
    }
    writes(a.shard, a.count * size_of(kernels::wide_of(a.dtype)));
    writes(partials, sizeof(double));
    *partials = kernels::cpu::accumulate(a);
  }

  void run_total(const View& partials, const View& scratch, double* result) override {
    begin_kernel(device(), "total");
    reads(partials.data, partials.bytes());
    writes(scratch.data, scratch.bytes());
    writes(result, sizeof(double));
    *result = std::accumulate(partials.get<double>(), partials.get<double>() + partials.count, 0.0);
  }

  void run_decide(const kernels::DecideArgs& a) override {
    begin_kernel(device(), "decide");
    reads(a.squares, bytes_of(a.squares, a.ranks * kernels::kPack));
    reads(a.groups, bytes_of(a.groups, 1));
    reads(a.group_of, bytes_of(a.group_of, a.parameters));
    writes(a.control, bytes_of(a.control, 1));
    writes(a.steps, bytes_of(a.steps, a.parameters));
    writes(a.coefficients, bytes_of(a.coefficients, a.parameters));
    kernels::cpu::decide(a);
  }

  void run_update(const kernels::UpdateArgs& a) override {
    begin_kernel(device(), "update");
    const std::int64_t wide = a.count * size_of(kernels::wide_of(a.dtype));
    reads(a.gradients, wide);
    reads(a.segments, bytes_of(a.segments, a.segment_count));
    reads(a.coefficients, bytes_of(a.coefficients, 1));
    writes(a.weights, a.count * size_of(a.dtype));
    writes(a.extra, a.count * kernels::extra_size_of(a.dtype));
    writes(a.first, wide);
    writes(a.second, wide);
    kernels::cpu::update(a, 0, a.count);
  }

  void run_weight_gradient(const View& to, const at::Tensor& grad_output, const at::Tensor& input,
                           bool add) override {
    const at::Tensor product = grad_output.t().mm(input).flatten();
    add ? to.tensor().add_(product) : to.tensor().copy_(product);
  }
};

/// Unlike a staged group it never makes the host wait, which would order the streams by accident.
class SimulatedGroup final : public Group {
 public:
  SimulatedGroup(const Team& team, c10::Device device, const GroupOptions& options)
      : team_(team), device_(device), host_(host_group(team, options)) {}

  void reduce_scatter(const View& whole, const Sum& sum) override {
    begin_kernel(device_, "reduce_scatter");
    reads(whole.data, whole.bytes());
    for (const View& view : {whole.shard(team_.rank(), team_.size()), sum.shard, sum.partials}) {
      writes(view.data, view.bytes());
    }
    host_->reduce_scatter(host(whole), {host(sum.shard), sum.add, host(sum.partials)});
  }

  void all_gather(const View& whole) override {
    begin_kernel(device_, "all_gather");
    writes(whole.data, whole.bytes());
    host_->all_gather(host(whole));
  }

  void broadcast(const View& bytes) override {
    begin_kernel(device_, "broadcast");
    access(bytes.data, bytes.bytes(), team_.rank() != 0);
    host_->broadcast(host(bytes));
  }

  [[nodiscard]] std::string_view name() const override { return "a simulated link"; }
  [[nodiscard]] std::int64_t scratch_bytes() const override { return 0; }

 private:
  static View host(const View& view) { return View::of(on_host(view.tensor())); }

  Team team_;
  c10::Device device_;
  std::unique_ptr<Group> host_;
};

class SimulatedBackend final : public Backend {
 public:
  [[nodiscard]] c10::DeviceType type() const override { return kType; }
  [[nodiscard]] std::vector<std::string> visible_devices() const override {
    std::vector<std::string> uuids(kDevices);
    for (int index = 0; index < kDevices; ++index) uuids[index] = text("GPU-{0}{0}{0}{0}", index);
    return uuids;
  }
  std::unique_ptr<Streams> make_streams(c10::Device device, Watchdog& /*watchdog*/) override {
    return device_streams(device);
  }
  std::unique_ptr<Kernels> make_kernels(c10::Device device, int rank) override {
    return std::make_unique<SimulatedKernels>(device, rank);
  }
  std::unique_ptr<Group> make_group(const Team& team, Kernels& kernels,
                                    const GroupOptions& options) override {
    return std::make_unique<SimulatedGroup>(team, kernels.device(), options);
  }
};

}  // namespace

std::shared_ptr<Backend> install() {
  static const auto backend = [] {
    register_runtime();
    register_operators();
    return std::make_shared<SimulatedBackend>();
  }();
  return backend;
}

}  // namespace sim
