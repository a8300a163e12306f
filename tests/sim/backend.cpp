// The engine's kernels and collectives on the simulator: the CPU's, with their accesses declared.
#include <span>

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

  void run_accumulate(const kernels::AccumulateArgs& a) override {
    begin_kernel(device(), "accumulate");
    for (int r = 0; r < a.pieces; ++r) {
      kernels::with_type(a.dtype,
                         [&]<class T>(T) { reads(kernels::piece_of<T>(a, r), a.count * size_of(a.dtype)); });
    }
    writes(a.shard, a.count * size_of(a.shard_dtype));
    reads(a.tiles, bytes_of(a.tiles, a.tile_count));
    writes(a.norms, bytes_of(a.norms, a.tile_count));
    kernels::cpu::accumulate(a);
  }

  void run_fold(const kernels::FoldArgs& a) override {
    begin_kernel(device(), "fold");
    reads(a.tiles_of, bytes_of(a.tiles_of, a.parameters));
    for (const auto& [begin, end] : std::span(a.tiles_of, a.parameters))
      reads(a.tiles + begin, bytes_of(a.tiles, end - begin));
    writes(a.norms, bytes_of(a.norms, 3 * a.parameters));
    kernels::cpu::fold(a);
  }

  void run_decide(const kernels::DecideArgs& a) override {
    begin_kernel(device(), "decide");
    for (const double* values : {a.squares, a.factors}) reads(values, bytes_of(values, a.parameters));
    reads(a.loss_scale, sizeof(double));
    writes(a.control, bytes_of(a.control, 1));
    kernels::cpu::decide(a);
  }

  void run_coefficients(const kernels::CoefficientArgs& a) override {
    begin_kernel(device(), "coefficients");
    reads(a.control, bytes_of(a.control, 1));
    reads(a.factors, bytes_of(a.factors, a.parameters));
    reads(a.groups, bytes_of(a.groups, 1));
    reads(a.group_of, bytes_of(a.group_of, a.parameters));
    writes(a.steps, bytes_of(a.steps, a.parameters));
    writes(a.coefficients, bytes_of(a.coefficients, a.parameters));
    kernels::cpu::coefficients(a);
  }

  void run_convert_master(const kernels::MasterArgs& a) override {
    begin_kernel(device(), "convert_master");
    access(a.master, bytes_of(a.master, a.count), a.to_master);
    access(a.weights, a.count * size_of(a.dtype), !a.to_master);
    access(a.residual, a.count * kernels::residual_size_of(a.dtype, a.small), !a.to_master);
    kernels::cpu::convert_master(a);
  }

  void run_quantized(const kernels::QuantizedArgs& a, bool to_values) override {
    begin_kernel(device(), to_values ? "dequantize" : "quantize");
    access(a.values, a.blocks * kernels::kBlock * size_of(a.dtype), to_values);
    access(a.codes, a.blocks * kernels::kBlock * a.bits / 8, !to_values);
    access(a.scales, bytes_of(a.scales, a.blocks), !to_values);
    to_values ? kernels::cpu::dequantize(a) : kernels::cpu::quantize(a);
  }

  void run_update(const kernels::UpdateArgs& a) override {
    begin_kernel(device(), "update");
    reads(a.gradients, a.count * size_of(a.gradient_dtype));
    reads(a.segments, bytes_of(a.segments, a.segment_count));
    reads(a.coefficients, bytes_of(a.coefficients, 1));
    writes(a.weights, a.count * size_of(a.dtype));
    writes(a.residual, a.count * kernels::residual_size_of(a.dtype, a.small));
    for (const void* moment : {a.first, a.second})
      writes(moment, kernels::moment_bytes(a.dtype, a.count, a.small));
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
    reads(sum.tiles.data, sum.tiles.bytes());
    for (const View& view : {whole.shard(team_.rank(), team_.size()), sum.shard, sum.norms}) {
      writes(view.data, view.bytes());
    }
    host_->reduce_scatter(host(whole), {host(sum.shard), sum.held, host(sum.tiles), host(sum.norms)});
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

  void all_reduce(const View& values, std::int64_t maxima) override {
    begin_kernel(device_, "all_reduce");
    writes(values.data, values.bytes());
    host_->all_reduce(host(values), maxima);
    // What follows it on any rank follows what came before it on all.
    Clock& clock = clock_of(device_);
    const View latest = View::allocate(c10::kCPU, DType::f64, std::ssize(clock));
    std::ranges::copy(clock, latest.get<double>());
    host_->all_reduce(latest, latest.count);
    std::copy_n(latest.get<double>(), latest.count, clock.begin());
  }

  void all_to_all(const std::vector<Transfer>& sends, const std::vector<Transfer>& receives) override {
    begin_kernel(device_, "all_to_all");
    host_->all_to_all(host(sends, false), host(receives, true));
  }

  void reserve(std::int64_t bytes) override { host_->reserve(bytes); }
  [[nodiscard]] std::string_view name() const override { return "a simulated link"; }
  [[nodiscard]] std::int64_t scratch_bytes() const override { return 0; }

 private:
  static View host(const View& view) { return view.defined() ? View::of(on_host(view.tensor())) : view; }

  static std::vector<Transfer> host(std::vector<Transfer> transfers, bool written) {
    for (Transfer& transfer : transfers) {
      access(transfer.bytes.data, transfer.bytes.bytes(), written);
      transfer.bytes = host(transfer.bytes);
    }
    return transfers;
  }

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
  std::unique_ptr<Mapper> make_mapper(c10::Device device, bool offloaded) override {
    return sim::make_mapper(device, offloaded);
  }
  [[nodiscard]] std::int64_t offload_room() const override { return host_memory(); }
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
