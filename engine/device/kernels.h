#pragma once

#include <span>

#include "engine/device/view.h"

namespace shardline {

/// Where a reduce-scatter leaves this rank's sum.
struct Sum {
  View shard;  ///< Wide, or bf16.
  int held;    ///< Sums that the shard holds already, and keeps.
  /// The bytes of the shard's tiles, and of the Norms that each receives. Undefined for no norms.
  View tiles{};
  View norms{};
};

/// The pieces that a rank has received. `others` holds `count` of them; its own is `own` instead.
struct Pieces {
  int count = 0;
  int own_index = 0;
  View own{};
  View others{};
  std::int64_t stride = 0;
  double scale = 1;  ///< Multiplies each piece.
};

struct PackOperands {
  View to, from;
  bool add;
};

struct DecideOperands {
  View control, squares, factors, loss_scale;
  double divisor, max_norm;
  bool dynamic_scale;
};

struct CoefficientOperands {
  View control, factors, groups, group_of, steps, coefficients;
};

struct UpdateOperands {
  View weights, residual, gradients, first, second, segments, coefficients;
  bool small = false;
};

/// The engine's kernels on one device. Each call checks that its operands are on that device, and
/// then launches on the current stream.
class Kernels {
 public:
  Kernels(c10::Device device, int rank) : device_(device), rank_(rank) {}
  virtual ~Kernels() = default;

  [[nodiscard]] c10::Device device() const { return device_; }
  [[nodiscard]] int rank() const { return rank_; }
  /// Throws PlacementError unless every defined operand is on the device.
  void require(std::string_view launch, std::initializer_list<const View*> operands) const;

  /// Copies or adds `from` to the start of `to`, and zeroes the rest of `to`.
  void pack(const View& to, const View& from, bool add);
  /// The same for several that do not overlap, in few launches.
  void pack_many(std::span<const PackOperands> all);
  void zero(const View& view);
  void accumulate(const Sum& sum, const Pieces& pieces);
  /// See kernels::FoldArgs.
  void fold(const View& tile_norms, const View& tiles_of, const View& norms);
  void decide(const DecideOperands& operands);
  void coefficients(const CoefficientOperands& operands);
  /// Between 16-bit weights with their residuals, and fp32 master weights. Residuals of dtype `byte` are
  /// small.
  void join_master(const View& weights, const View& residual, const View& master);
  void split_master(const View& master, const View& weights, const View& residual);
  void update(const UpdateOperands& operands);
  /// `values` has whole blocks, and `packed` has packed_bytes() for them: all the codes, and then the scales.
  void quantize(Quantize format, const View& values, const View& packed);
  /// Writes only the blocks that hold any of `elements`.
  void dequantize(Quantize format, const View& packed, const View& values, kernels::Interval elements);
  /// `to` (out by in) receives `grad_output` transposed times `input`. Both are contiguous matrices.
  void weight_gradient(const View& to, const at::Tensor& grad_output, const at::Tensor& input, bool add);

  /// Memory for buckets and shards.
  [[nodiscard]] virtual View allocate(DType dtype, std::int64_t count) const;
  [[nodiscard]] virtual View zeros(DType dtype, std::int64_t count);
  /// Host memory that the device copies to and from without holding up the host.
  [[nodiscard]] virtual View allocate_pinned(std::int64_t bytes) const;
  /// Copies `values` into `to` without holding up the host.
  template <class T>
  void upload(const View& to, const std::vector<T>& values) const {
    const View host = allocate_pinned(to.bytes());
    std::ranges::copy(values, host.get<T>());
    // The pinned allocator keeps the memory until the copy has run.
    to.as(DType::byte).tensor().copy_(host.tensor(), true);
  }
  /// The bytes of `values`, in new memory on the device.
  template <class T>
  [[nodiscard]] View uploaded(const std::vector<T>& values) const {
    const View view = allocate(DType::byte, static_cast<std::int64_t>(values.size() * sizeof(T)));
    upload(view, values);
    return view;
  }

 protected:
  virtual void run_pack(const kernels::PackArgs& args) = 0;
  virtual void run_pack_many(std::span<const kernels::PackArgs> all) {
    for (const kernels::PackArgs& args : all) run_pack(args);
  }
  virtual void run_accumulate(const kernels::AccumulateArgs& args) = 0;
  virtual void run_fold(const kernels::FoldArgs& args) = 0;
  virtual void run_decide(const kernels::DecideArgs& args) = 0;
  virtual void run_coefficients(const kernels::CoefficientArgs& args) = 0;
  virtual void run_convert_master(const kernels::MasterArgs& args) = 0;
  virtual void run_quantized(const kernels::QuantizedArgs& args, bool to_values) = 0;
  virtual void run_update(const kernels::UpdateArgs& args) = 0;
  virtual void run_weight_gradient(const View& to, const at::Tensor& grad_output, const at::Tensor& input,
                                   bool add) = 0;

 private:
  [[nodiscard]] kernels::PackArgs pack_args(const View& to, const View& from, bool add) const;

  c10::Device device_;
  int rank_;
};

kernels::AccumulateArgs accumulate_args(const Sum& sum, const Pieces& pieces);

/// "PlacementError on rank 1 (cuda:1): " followed by `message`.
std::string placement_text(int rank, c10::Device device, std::string_view message);

}  // namespace shardline
