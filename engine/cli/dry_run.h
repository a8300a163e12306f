#pragma once

#include <string>

namespace shardline {

/// Hands this process to the Python package, which can build a hub's model. `request` is the JSON of the
/// flags.
[[noreturn]] void plan_by_dry_run(const std::string& request);

}  // namespace shardline
