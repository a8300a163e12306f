#pragma once

#include <deque>
#include <unordered_map>

#include "engine/model/inventory.h"

namespace shardline {

/// A part of this rank's shard of a bucket.
struct OwnedSlice : Slice {
  int bucket;
};

struct Parameter : Item {
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> dim_order;  ///< Of its dimensions in memory, in which its elements are counted.
  std::vector<std::int64_t> strides;
  std::vector<OwnedSlice> owned;  ///< In ascending order.

  /// The owned slice that holds element `index`.
  [[nodiscard]] const OwnedSlice& slice_at(std::int64_t index) const;
};

/// The optimizers' parameters, and who owns which of their elements. It only ever grows.
class ParameterTable {
 public:
  ParameterTable(const Team& team, const Options& options, const std::vector<Item>& items);
  void add(const std::vector<Item>& items);

  [[nodiscard]] const Plan& plan() const { return plan_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int count() const { return static_cast<int>(parameters_.size()); }
  [[nodiscard]] const Parameter& operator[](int parameter) const { return parameters_[parameter]; }
  [[nodiscard]] auto begin() const { return parameters_.begin(); }
  [[nodiscard]] auto end() const { return parameters_.end(); }
  [[nodiscard]] std::optional<int> index_of(const at::Tensor& tensor) const;

  /// This rank's shard of a bucket's weights or gradients.
  [[nodiscard]] View shard_of(int bucket, const View& whole) const {
    return whole.part(plan_.shard_begin(bucket, rank_), plan_.shard_size(bucket));
  }

  /// Whether any of the bucket's parameters requires a gradient.
  [[nodiscard]] bool trainable(int bucket) const;
  /// Whether any of the bucket's parameters is among `chosen`.
  [[nodiscard]] bool holds_any(int bucket, const std::vector<bool>& chosen) const;
  /// "first ... last (7 tensors)".
  [[nodiscard]] std::string names_in(int bucket) const;

  /// Tells autograd and autocast that the values changed, which the engine's own writes do not.
  void mark_changed(const std::vector<bool>& chosen) const;

 private:
  int rank_;
  Plan plan_;
  std::deque<Parameter> parameters_;
  std::unordered_map<const void*, int> indices_;
};

}  // namespace shardline
