// What `shardline plan` knows of a model, and the memory that follows from it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shardline/memory.h"

namespace shardline {

struct StateDict;

struct Footprint {
  Memory held;
  std::int64_t backward = 0;  ///< Whole gradients that autograd holds before the engine gets them.
  std::int64_t sent = 0;      ///< In each step.

  [[nodiscard]] std::int64_t peak() const { return held.total + backward; }
};

struct ModelSize {
  struct Parameter {
    std::int64_t count = 0;
    bool packable = true;
    std::size_t layer = 0;  ///< See layer_of().
  };

  std::vector<Parameter> parameters;  ///< A tied one appears once.
  std::int64_t other_bytes = 0;       ///< Of buffers, and of integer and packed tensors.
  /// The most elements of gradient that autograd holds at once. Zero if only a count is known.
  std::int64_t largest_gradient = 0;
  std::int64_t in_adapter = 0;  ///< Of the parameters, if the files were an adapter's.

  /// From a count such as "7.5B", or from a model's files.
  static ModelSize parse(const std::string& typed);
  static ModelSize of(StateDict state);

  [[nodiscard]] std::int64_t count() const;
  [[nodiscard]] Footprint footprint(const EstimateOptions& options) const;
};

}  // namespace shardline
