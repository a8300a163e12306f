#include "engine/shard/gradient_store.h"

namespace shardline {

GradientStore::GradientStore(const Plan& plan, Communicator& comm)
    : plan_(plan),
      comm_(comm),
      buckets_(plan.bucket_count()),
      partials_(comm.kernels().zeros(DType::f64, plan.bucket_count() * comm.kernels().partials())),
      scratch_(comm.kernels().zeros(DType::f64, comm.kernels().partials())),
      norms_(comm.kernels().zeros(DType::f64, plan.ranks() * kernels::kPack)),
      comm_done_(comm.make_event()) {}

View GradientStore::make_shard(const View& whole) {
  return comm_.kernels().allocate(kernels::wide_of(whole.dtype), whole.count / plan_.ranks());
}

View GradientStore::partials(int bucket) const {
  return partials_.part(bucket * comm_.kernels().partials(), comm_.kernels().partials());
}

View GradientStore::open(int b) {
  State& state = buckets_[b];
  const Bucket& bucket = plan_.bucket(b);
  const auto view_of = [&](const Buffer& buffer) {
    return buffer.memory.part(0, bucket.bytes()).as(bucket.dtype);
  };
  if (state.whole != nullptr) return view_of(*state.whole);
  state.whole = &acquire(b);
  // The buffer is handed out again, so its next writer must wait for the reduce that reads it.
  comm_.wait(*state.whole->released);
  View whole = view_of(*state.whole);
  const bool holds_sum = state.in_place && state.summed;
  state.written.assign(bucket.slices.size(), holds_sum);
  if (holds_sum) {
    // New gradients go on top of our shard's sum. The rest was sent, and must not count twice.
    const std::int64_t begin = state.shard.count * comm_.job().team.rank();
    const std::int64_t end = begin + state.shard.count;
    comm_.kernels().zero(whole.part(0, begin));
    comm_.kernels().zero(whole.part(end, whole.count - end));
  }
  return whole;
}

GradientStore::Target GradientStore::claim(SliceIndex at) {
  const Slice& slice = plan_.slice(at);
  const View view = open(at.bucket).part(slice.offset, slice.padded);
  const bool add = buckets_[at.bucket].written[at.slice];
  buckets_[at.bucket].written[at.slice] = true;
  return {view, add};
}

void GradientStore::reduce(int b) {
  State& state = buckets_[b];
  const View whole = open(b);
  for (int s = 0; s < std::ssize(state.written); ++s) {
    if (!state.written[s]) comm_.kernels().zero(claim({b, s}).view);
  }
  if (!state.shard.defined()) {
    state.shard = make_shard(whole);
    state.in_place = state.shard.storage.is_alias_of(whole.storage);
  }
  comm_.reduce_scatter(b, whole, {state.shard, state.summed && !state.in_place, partials(b)},
                       *state.whole->released);
  release(*std::exchange(state.whole, nullptr));
  state.summed = state.has_norm = true;
}

const View& GradientStore::gather_norms() {
  std::vector<View> stale;
  for (int b = 0; b < plan_.bucket_count(); ++b) {
    if (!buckets_[b].summed && std::exchange(buckets_[b].has_norm, false)) stale.push_back(partials(b));
  }
  // On the comm lane this follows the reduces with no wait of its own.
  comm_.launch(SpanKind::norm, -1, norms_, *comm_done_, [this, stale = std::move(stale)] {
    for (const View& view : stale) comm_.kernels().zero(view);
    comm_.kernels().total(partials_, scratch_, norms_.shard(comm_.job().team.rank(), plan_.ranks()));
    comm_.group().all_gather(norms_);
  });
  // The decision reads the norms, and the update reads the shards that the reduces wrote.
  comm_.wait(*comm_done_);
  return norms_;
}

void GradientStore::discard(int parameter) {
  comm_done_->record(Lane::comm);
  // A reduce may still be writing the shard that is zeroed here.
  comm_.wait(*comm_done_);
  for (const SliceIndex at : plan_.slices_of(parameter)) {
    if (is_open(at.bucket)) comm_.kernels().zero(claim(at).view);
    if (!is_summed(at.bucket)) continue;
    for (const Slice& slice : plan_.owned(at.bucket, comm_.job().team.rank())) {
      if (slice.parameter == parameter) {
        comm_.kernels().zero(shard(at.bucket).part(slice.offset, slice.padded));
      }
    }
    comm_.kernels().accumulate({shard(at.bucket), true, partials(at.bucket)}, {});
  }
}

void GradientStore::clear() {
  for (State& state : buckets_) {
    if (state.whole != nullptr) release(*std::exchange(state.whole, nullptr));
    state.summed = false;
  }
}

void GradientStore::count(Memory& memory) const {
  for (const State& state : buckets_) memory.gradients += state.in_place ? 0 : state.shard.held_bytes();
  memory.scratch += partials_.held_bytes() + scratch_.held_bytes() + norms_.held_bytes();
}

}  // namespace shardline
