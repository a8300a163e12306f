#pragma once

#include <torch/data/samplers/base.h>

#include <cstdint>
#include <vector>

#include "shardline/world.h"

namespace shardline {

struct SamplerOptions {
  std::uint64_t seed = 0;  ///< The same on all ranks.
  bool shuffle = true;
  /// Samples that all ranks together have consumed, over all epochs: where a resumed run starts.
  std::uint64_t consumed = 0;
};

/// Gives each rank a disjoint share of equal length, shuffled anew for each pass of the loader.
/// An epoch leaves out the last `size % ranks` samples of its shuffle.
class DistributedSampler : public torch::data::samplers::Sampler<> {
 public:
  DistributedSampler(std::size_t size, const World& world, const SamplerOptions& options = {});

  /// Moves to the next epoch, unless nothing was drawn since the sampler was made or loaded.
  void reset(std::optional<std::size_t> new_size = std::nullopt) override;
  /// The indices of this rank's next batch, or nothing at the end of an epoch.
  std::optional<std::vector<std::size_t>> next(std::size_t batch_size) override;
  /// These store and restore the position in the data.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  void resize(std::size_t size);
  void seek(std::uint64_t consumed);

  std::size_t rank_;
  std::size_t ranks_;
  SamplerOptions options_;
  std::vector<std::size_t> order_;
  std::size_t share_ = 0;
  std::uint64_t epoch_ = 0;
  std::size_t drawn_ = 0;  ///< By this rank, in this epoch.
  bool started_ = false;
};

}  // namespace shardline
