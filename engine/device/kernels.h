#pragma once

#include "engine/device/view.h"

namespace shardline {

/// Where a reduce-scatter leaves this rank's sum.
struct Sum {
  View shard;     ///< Wide.
  bool add;       ///< Keep what the shard holds.
  View partials;  ///< Receives the shard's squared norm, as `Kernels::partials()` doubles.
};

/// The pieces that a rank has received. `others` holds `count` of them; its own is `own` instead.
struct Pieces {
  int count = 0;
  int own_index = 0;
  View own{};
  View others{};
  std::int64_t stride = 0;
};

struct DecideOperands {
  View control, squares, groups, group_of, steps, coefficients;
  double divisor, max_norm;
  bool dynamic_scale;
};

struct UpdateOperands {
  View weights, extra, gradients, first, second, segments, coefficients;
};

/// The engine's kernels on one device. Each call checks that its operands are on that device, and
/// then launches on the current stream.
class Kernels {
 public:
  Kernels(c10::Device device, int rank) : device_(device), rank_(rank) {}
  virtual ~Kernels() = default;

  [[nodiscard]] c10::Device device() const { return device_; }
  /// Throws PlacementError unless every defined operand is on the device.
  void require(std::string_view launch, std::initializer_list<const View*> operands) const;

  /// Copies or adds `from` to the start of `to`, and zeroes the rest of `to`.
  void pack(const View& to, const View& from, bool add);
  void zero(const View& view);
  void accumulate(const Sum& sum, const Pieces& pieces);
  /// Adds up `partials` into the first element of `result`. `scratch` holds `partials()` doubles.
  void total(const View& partials, const View& scratch, const View& result);
  void decide(const DecideOperands& operands);
  void update(const UpdateOperands& operands);
  /// `to` (out by in) receives `grad_output` transposed times `input`. Both are contiguous matrices.
  void weight_gradient(const View& to, const at::Tensor& grad_output, const at::Tensor& input, bool add);

  [[nodiscard]] virtual std::int64_t partials() const { return 1; }
  /// Memory for buckets and shards.
  [[nodiscard]] virtual View allocate(DType dtype, std::int64_t count) const;
  [[nodiscard]] View zeros(DType dtype, std::int64_t count);
  /// Host memory that the device copies to and from without holding up the host.
  [[nodiscard]] virtual View allocate_pinned(std::int64_t bytes) const;

 protected:
  virtual void run_pack(const kernels::PackArgs& args) = 0;
  virtual void run_accumulate(const kernels::AccumulateArgs& args, double* partials) = 0;
  virtual void run_total(const View& partials, const View& scratch, double* result) = 0;
  virtual void run_decide(const kernels::DecideArgs& args) = 0;
  virtual void run_update(const kernels::UpdateArgs& args) = 0;
  virtual void run_weight_gradient(const View& to, const at::Tensor& grad_output, const at::Tensor& input,
                                   bool add) = 0;

 private:
  c10::Device device_;
  int rank_;
};

kernels::AccumulateArgs accumulate_args(const View& shard, bool add, const Pieces& pieces);

/// "PlacementError on rank 1 (cuda:1): " followed by `message`.
std::string placement_text(int rank, c10::Device device, std::string_view message);

}  // namespace shardline
