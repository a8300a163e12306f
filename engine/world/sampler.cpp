// LibTorch's DistributedRandomSampler repeats samples by default, keeps its shuffle unless told the
// epoch, and is rewound by the loader when a resumed run begins.
#include "shardline/sampler.h"

#include <torch/serialize/archive.h>

#include <numeric>
#include <random>

#include "engine/util/text.h"

namespace shardline {

DistributedSampler::DistributedSampler(std::size_t size, const World& world, const SamplerOptions& options)
    : rank_(world.rank()), ranks_(world.size()), options_(options) {
  resize(size);
  seek(options.consumed);
}

void DistributedSampler::resize(std::size_t size) {
  if (size < ranks_) {
    throw std::invalid_argument(
        text("{} samples cannot be shared among {} ranks. Use more data or fewer ranks", size, ranks_));
  }
  order_.resize(size);
  share_ = size / ranks_;
}

void DistributedSampler::seek(std::uint64_t consumed) {
  epoch_ = consumed / ranks_ / share_;
  drawn_ = consumed / ranks_ % share_;
  started_ = false;
  std::iota(order_.begin(), order_.end(), 0);
  if (!options_.shuffle) return;
  // std::shuffle may differ between standard libraries, and all hosts must agree.
  std::seed_seq seeds{options_.seed, options_.seed >> 32, epoch_};
  std::mt19937_64 random(seeds);
  for (std::size_t i = order_.size() - 1; i > 0; --i) std::swap(order_[i], order_[random() % (i + 1)]);
}

void DistributedSampler::reset(std::optional<std::size_t> new_size) {
  if (!started_ && !new_size) return;
  if (new_size) resize(*new_size);
  seek((epoch_ + (started_ ? 1 : 0)) * share_ * ranks_);
}

std::optional<std::vector<std::size_t>> DistributedSampler::next(std::size_t batch_size) {
  started_ = true;
  if (drawn_ == share_) return std::nullopt;
  std::vector<std::size_t> batch(std::min(batch_size, share_ - drawn_));
  for (std::size_t& index : batch) index = order_[drawn_++ * ranks_ + rank_];
  return batch;
}

void DistributedSampler::save(torch::serialize::OutputArchive& archive) const {
  archive.write("consumed", c10::IValue(static_cast<std::int64_t>((epoch_ * share_ + drawn_) * ranks_)));
}

void DistributedSampler::load(torch::serialize::InputArchive& archive) {
  c10::IValue consumed;
  archive.read("consumed", consumed);
  seek(consumed.toInt());
}

}  // namespace shardline
