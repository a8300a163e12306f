// Different tensors on the same memory, which moving one of them into a bucket would untie in silence.
#pragma once

#include <optional>

#include "engine/model/sources.h"

namespace shardline {

/// The names of two tensors that overlap, if one of them is among `moving`. A tensor may be listed twice.
std::optional<std::pair<std::string, std::string>> find_aliases(const std::vector<NamedTensor>& moving,
                                                                const std::vector<NamedTensor>& staying);

}  // namespace shardline
