#include <ATen/ops/empty.h>

#include "engine/optim/local_rule.h"

namespace shardline {
namespace {

/// Every rank steps every parameter, as one flat tensor of the elements that it owns, even if it
/// owns none. So counters and other values in the state advance alike on all ranks, with no exchange.
class SliceRule final : public LocalRule {
 public:
  using LocalRule::LocalRule;

  void update(const Step& step) override {
    const std::vector<double> scales = gradient_scales(step);
    if (scales.empty()) return;
    std::map<int, Local> own;
    for (int p = 0; p < parts_.table.count(); ++p) {
      if (step.parameters[p]) own[p] = local_copy(p, scales[p]);
    }
    step_local(own);
    for (const auto& [p, local] : own) {
      const ShardedTensor updated = over_runs(p, local.weight);
      const ShardedTensor masters = parts_.masters.values(p);
      for (const Run& run : masters.runs) masters.write(run.begin, updated.read(run));
      layouts_[p] = {local_[p].steps, local_[p].values};
      for (const auto& [name, slot] : local_[p].slots)
        layouts_[p].slots[name] = whole_layout(p, slot.scalar_type());
    }
    for (const int b : step.buckets) step.publish(b);
  }

  [[nodiscard]] ShardedTensor slot(int p, const std::string& name) const override {
    return read_on_device(over_runs(p, local_[p].slots.at(name)));
  }

  void reset(int p, const StateLayout& layout) override {
    layouts_[p] = widened(p, layout);
    for (auto& [name, slot] : layouts_[p].slots) slot = whole_layout(p, slot.dtype);
    allocate_local(p, layouts_[p], [&](const TensorLayout& whole) {
      return TensorLayout{{owned_count(p)}, {0}, whole.dtype};
    });
  }

 private:
  [[nodiscard]] std::int64_t owned_count(int p) const {
    std::int64_t count = 0;
    for (const OwnedSlice& slice : parts_.table[p].owned) count += slice.count;
    return count;
  }

  [[nodiscard]] TensorLayout whole_layout(int p, c10::ScalarType dtype) const {
    return {parts_.table[p].sizes, parts_.table[p].dim_order, dtype};
  }

  /// `local` as this rank's runs of the parameter, one after another.
  [[nodiscard]] ShardedTensor over_runs(int p, const at::Tensor& local) const {
    const std::vector<Run> runs = ShardedTensor::like(parts_.table[p]).runs;
    std::vector<at::Tensor> pieces;
    std::int64_t at = 0;
    for (const Run& run : runs)
      pieces.push_back(local.narrow(0, std::exchange(at, at + run.count), run.count));
    return ShardedTensor::over(whole_layout(p, local.scalar_type()), runs, std::move(pieces));
  }

  Local local_copy(int p, double scale) {
    const ShardedTensor masters = parts_.masters.values(p);
    const auto options = at::TensorOptions(local_device()).dtype(masters.layout.dtype);
    Local local{at::empty({owned_count(p)}, options), at::empty({owned_count(p)}, options)};
    std::int64_t at = 0;
    for (const OwnedSlice& slice : parts_.table[p].owned) {
      local.weight.narrow(0, at, slice.count).copy_(masters.read({slice.begin, slice.count}));
      local.gradient.narrow(0, at, slice.count).copy_(parts_.gradients.piece(slice).tensor());
      at += slice.count;
    }
    local.gradient.mul_(scale);
    return local;
  }
};

}  // namespace

std::unique_ptr<UpdateRule> slice_rule(const UpdateRule::Parts& parts) {
  return std::make_unique<SliceRule>(parts);
}

}  // namespace shardline
