// Whether a model fits on a card, and the settings with which it would. `plan` and the error for running out
// of memory both speak through this.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/plan/plan.h"

namespace shardline {

/// A model's tensors after wrapping, by what a setting can do with them.
struct ModelTensors {
  std::vector<TensorSpec> trained{};
  std::vector<TensorSpec> frozen{};
  std::vector<TensorSpec> packable{};  ///< Frozen too.
  std::int64_t whole_bytes = 0;        ///< Of buffers, and all else that each rank holds whole.
};

struct OptimizerKind {
  Rule rule = Rule::fused;
  double moments = 2;      ///< Its state for each weight, in numbers as wide as the master weight.
  double temporaries = 1;  ///< The same for what its step makes, unless it is fused.
};

/// One way to run a micro-batch, in one precision and with or without activation checkpointing.
struct Pass {
  std::vector<ModelTensors> models;  ///< The one that trains, and then its frozen companions.
  Precision precision = Precision::fp32;
  std::int64_t activations = 0;
  double flops = 0;
  std::string checkpointing{};  ///< The code that turns it on, unless the program is to stay as it is.
};

/// Bytes at the peak: on a card, but for `host`.
struct Breakdown {
  std::int64_t weights = 0;
  std::int64_t gradients = 0;
  std::int64_t state = 0;
  std::int64_t scratch = 0;
  std::int64_t activations = 0;
  std::int64_t allowance = 0;  ///< For CUDA, NCCL, and the gaps between tensors.
  std::int64_t host = 0;       ///< What all ranks of a host offload.

  [[nodiscard]] std::int64_t peak() const { return weights + gradients + state + scratch + activations; }
  [[nodiscard]] std::int64_t needed() const { return peak() + allowance; }
  /// "1.0 GB of weights, ... and 2.0 GB of scratch", and the rest if there are activations.
  [[nodiscard]] std::string text() const;
};

struct Candidate {
  EstimateOptions options;
  int pass = 0;
  Breakdown bytes{};
  bool rounds = false;  ///< It gives another result than the present settings.
  double seconds = 0;   ///< For a step. It is good only for ranking.
};

/// A job with its present settings and its first pass, and the others that it could have.
struct FitQuestion {
  std::vector<Pass> passes;
  EstimateOptions present;
  OptimizerKind optimizer{};
  std::int64_t memory = 0;       ///< Of a card. Zero if it is not known.
  std::int64_t host_memory = 0;  ///< The same for a host.
  std::optional<std::int64_t> allowance{};
  bool keeps_stage = false;
  bool keeps_offload = false;

  [[nodiscard]] Candidate weigh(const EstimateOptions& options, int pass) const;
  [[nodiscard]] bool fits(const Candidate& candidate) const;
  /// Those that keep the result and then those that round, each from the fastest on. One that is slower than
  /// another is left out, unless it is clearly smaller or the first to fit.
  [[nodiscard]] std::vector<Candidate> candidates() const;
  /// The first that fits, or else the smallest.
  [[nodiscard]] Candidate best() const;

  /// A line for each candidate, with a bar against the card.
  [[nodiscard]] std::vector<std::string> bars() const;
  /// The engine's arguments, as Python takes them.
  [[nodiscard]] static std::string arguments(const EstimateOptions& options);
  /// What a candidate changes in the result. Empty if nothing.
  [[nodiscard]] std::string changes(const Candidate& candidate) const;
};

}  // namespace shardline
