#pragma once

#include <set>

#include "engine/guard/placement_guard.h"

namespace shardline {

/// Moves a batch's tensors to the rank's device, and casts the floating ones to the working dtype.
class BatchPlacer {
 public:
  BatchPlacer(PlacementGuard& guard, const Options& options) : guard_(guard), options_(options) {}

  /// When `audited`, warns of a field of whole numbers that the cast changes. That waits for the device.
  at::Tensor place(const at::Tensor& tensor, std::string_view field, bool audited);

 private:
  void warn_if_rounded(const at::Tensor& tensor, c10::ScalarType dtype, const std::string& field);

  PlacementGuard& guard_;
  const Options& options_;
  std::set<std::string> warned_;
};

}  // namespace shardline
