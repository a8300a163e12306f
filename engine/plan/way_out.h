#pragma once

#include "engine/plan/fit.h"

namespace shardline {

/// A card as an allocation found it.
struct CardUse {
  std::int64_t capacity = 0;
  std::int64_t tensors = 0;  ///< In torch's allocator, with the one that did not fit.
  std::int64_t outside = 0;  ///< All that is not in that allocator, other processes' too.
};

/// The lines for a rank whose `device` has run out of memory: what it holds, and the settings that would hold
/// less. `question` has one pass, and lacks what `card` tells.
std::vector<std::string> way_out(const std::string& device, const Memory& held, const CardUse& card,
                                 FitQuestion question);

}  // namespace shardline
