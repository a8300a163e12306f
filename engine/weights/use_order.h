#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

namespace shardline {

/// Predicts the order in which blocks of weights are used, from their order in the last step.
class UseOrder {
 public:
  /// For a model that takes no steps, each return to its first block counts as one.
  explicit UseOrder(bool takes_no_steps = false) : takes_no_steps_(takes_no_steps) {}

  /// Notes a use. Returns false if the last use was of the same block.
  bool use(int block);
  /// The uses so far become the prediction.
  void next_step();

  /// The steps in which any block was used, before this one.
  [[nodiscard]] std::int64_t steps() const { return steps_; }
  /// The uses that are expected in the rest of this step.
  [[nodiscard]] std::span<const int> ahead() const { return std::span(expected_).subspan(next_); }
  /// How many uses come before the block's next one, which may be in the next step.
  [[nodiscard]] std::size_t distance(int block) const;

 private:
  static constexpr int kNone = -1;
  static constexpr int kAny = -2;

  /// The first use of `block` after `before` from `next_` on, or else in the next step.
  [[nodiscard]] std::size_t find(int before, int block) const;

  bool takes_no_steps_;
  std::vector<int> seen_;
  std::vector<int> expected_;
  /// Where in `expected_` each block follows each other one, or any.
  std::map<std::pair<int, int>, std::vector<std::size_t>> places_;
  std::size_t next_ = 0;
  std::int64_t steps_ = 0;
  int last_ = kNone;
};

}  // namespace shardline
