#pragma once

#include <string>
#include <vector>

#include "engine/plan/plan.h"

namespace shardline {

/// The lines for a rank whose `device` has run out of memory: what the engine holds there, and the settings
/// that would hold less, with the fastest first. `packable` is what NF4 would save of `frozen`. The other
/// arguments are those of estimate().
std::vector<std::string> way_out(const std::string& device, const Memory& held, const Plan& plan,
                                 const Plan& frozen, std::int64_t packable, const EstimateOptions& present);

}  // namespace shardline
