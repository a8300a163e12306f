#pragma once

#include <cstdint>

namespace shardline {

/// What is kept for each element of a parameter: its master weight, and the optimizer's moments.
enum class Field : std::uint8_t { weight, first, second };

}  // namespace shardline
