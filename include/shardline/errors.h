// What shardline throws. A bad option or an unsupported model is a std::invalid_argument.
#pragma once

#include <stdexcept>

namespace shardline {

/// The base of the other three errors. Thrown itself for a loop that the engine cannot follow, and for
/// gradients that stay non-finite.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A tensor or a rank is on the wrong device, or a tensor would never be trained.
struct PlacementError : Error {
  using Error::Error;
};

/// Another rank failed, left, stalled or disagrees with this one.
struct RankError : Error {
  using Error::Error;
};

/// A checkpoint cannot be written or trusted. Nothing was changed.
struct CheckpointError : Error {
  using Error::Error;
};

}  // namespace shardline
