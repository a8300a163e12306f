#include "engine/shard/gatherer.h"

namespace shardline {

Gatherer::Gatherer(const FlatParameters& parameters, Communicator& comm)
    : parameters_(parameters), comm_(comm) {
  for (int b = 0; b < parameters.plan().bucket_count(); ++b) gathered_.push_back(comm.make_event());
  parameters.use_signal().on_use = [this](int parameter) {
    // The operator reads a bucket that its gather may still be writing. Every use waits, not only
    // the first, since they may be on different streams.
    for (const SliceIndex at : parameters_.plan().slices_of(parameter)) comm_.wait(*gathered_[at.bucket]);
  };
}

Gatherer::~Gatherer() {
  comm_.streams().drain();
  watch(false);
  const std::scoped_lock lock(parameters_.use_signal().mutex);
  parameters_.use_signal().on_use = nullptr;
}

void Gatherer::launch(int bucket) {
  comm_.all_gather(bucket, parameters_.bucket(bucket), *gathered_[bucket]);
  latest_ = gathered_[bucket].get();
}

void Gatherer::wait_for_all() {
  if (!pending()) return;
  // Whatever follows may read any parameter. The lane runs in order, so the last gather stands for all.
  comm_.wait(*latest_);
  latest_ = nullptr;
  watch(false);
}

void Gatherer::wait_at_use() { watch(pending()); }

void Gatherer::watch(bool watched) const {
  if (parameters_.use_signal().armed.exchange(watched) == watched) return;
  for (const Parameter& parameter : parameters_) set_watched(parameter.tensor, watched);
}

}  // namespace shardline
