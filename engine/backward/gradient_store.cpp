#include "engine/backward/gradient_store.h"

namespace shardline {

using kernels::Interval;

void for_each_run(const std::vector<bool>& flags, c10::function_ref<void(int, int)> visit) {
  for (auto first = std::ranges::find(flags, true); first != flags.end();) {
    const auto last = std::find(first, flags.end(), false);
    visit(static_cast<int>(first - flags.begin()), static_cast<int>(last - first));
    first = std::find(last, flags.end(), true);
  }
}

GradientStore::GradientStore(const ParameterTable& table, Kernels& kernels, Communicator& comm,
                             Offloader& offloader)
    : table_(table),
      plan_(table.plan()),
      kernels_(kernels),
      comm_(comm),
      offloader_(offloader),
      comm_done_(comm.make_event()) {}

void GradientStore::grow() {
  tiles_of_.resize(table_.count());
  for (auto b = static_cast<int>(buckets_.size()); b < plan_.bucket_count(); ++b) {
    State& state = buckets_.emplace_back();
    state.tiles.begin = std::ssize(tiles_);
    for (const Slice& slice : plan_.owned(b, table_.rank())) {
      // A parameter that spans buckets has them to itself, so its tiles follow each other.
      Interval& own = tiles_of_[slice.parameter];
      if (own.begin == own.end) own.begin = std::ssize(tiles_);
      for (std::int64_t at = 0; at < slice.padded; at += kernels::kTile) {
        tiles_.push_back({slice.offset + at, slice.offset + std::min(at + kernels::kTile, slice.padded)});
      }
      own.end = std::ssize(tiles_);
    }
    state.tiles.end = std::ssize(tiles_);
  }
  device_tiles_ = kernels_.uploaded(tiles_);
  device_tiles_of_ = kernels_.uploaded(tiles_of_);
  const View earlier = std::exchange(tile_norms_, kernels_.allocate(DType::f64, 3 * std::ssize(tiles_)));
  kernels_.pack(tile_norms_, earlier, false);
  norms_ = kernels_.zeros(DType::f64, 3 * table_.count());
  norms_of_one_ = kernels_.allocate(DType::f64, 3);
}

GradientStore::Buffer GradientStore::make_buffer(std::int64_t bytes) const {
  return {kernels_.allocate(DType::byte, bytes), comm_.make_event()};
}

View GradientStore::make_shard(int bucket, const View& whole) {
  const DType dtype = plan_.format().gradient_dtype(whole.dtype);
  const std::int64_t count = plan_.shard_size(bucket);
  return offloader_.offloads().gradients ? offloader_.allocate(dtype, count)
                                         : kernels_.allocate(dtype, count);
}

void GradientStore::ensure_shard(int bucket, const View& whole) {
  State& state = buckets_[bucket];
  if (state.shard.defined()) return;
  state.shard = make_shard(bucket, whole);
  state.in_place = state.shard.storage.is_alias_of(whole.storage);
}

Sum GradientStore::sum_into(int bucket, Interval tiles, int held) const {
  const State& state = buckets_[bucket];
  const std::int64_t begin = std::max(tiles.begin, state.tiles.begin);
  const std::int64_t count = std::min(tiles.end, state.tiles.end) - begin;
  constexpr std::int64_t kTileBytes = sizeof(Interval);
  return {state.shard, held, device_tiles_.part(begin * kTileBytes, count * kTileBytes),
          tile_norms_.part(3 * begin, 3 * count)};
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
  const bool holds_sum = state.in_place && state.holds == Shard::summed;
  state.written.assign(bucket.slices.size(), holds_sum);
  if (holds_sum) {
    // New gradients go on top of our shard's sum. The rest was sent, and must not count twice.
    const std::int64_t begin = state.shard.count * table_.rank();
    const std::int64_t end = begin + state.shard.count;
    kernels_.zero(whole.part(0, begin));
    kernels_.zero(whole.part(end, whole.count - end));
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
  state.written.flip();
  for_each_run(state.written, [&](int first, int count) {
    const std::int64_t begin = plan_.slice({b, first}).offset;
    const Slice& last = plan_.slice({b, first + count - 1});
    kernels_.zero(whole.part(begin, last.offset + last.padded - begin));
  });
  state.written.assign(state.written.size(), true);
  ensure_shard(b, whole);
  state.sums = state.holds == Shard::summed && !state.in_place ? state.sums + 1 : 1;
  Sum sum = sum_into(b, state.tiles, state.sums - 1);
  const Offloader::Batch batch = offloader_.prefetch(b, {{.home = sum.shard, .read = sum.held > 0}});
  sum.shard = batch.views.front();
  offloader_.acquire(batch, Lane::comm);
  plan_.bucket(b).local ? comm_.reduce_alone(b, whole, sum, *state.whole->released)
                        : comm_.reduce_scatter(b, whole, sum, *state.whole->released);
  offloader_.release(batch, Lane::comm);
  release(*std::exchange(state.whole, nullptr));
  state.holds = Shard::summed;
  comm_busy_ = true;
}

void GradientStore::wait_for_comm() {
  if (!std::exchange(comm_busy_, false)) return;
  comm_done_->record(Lane::comm);
  // Reduces write the shards and their tiles' norms, and sum_norms() reads those and writes the norms.
  comm_.wait(*comm_done_);
  offloader_.finish();
}

const View& GradientStore::shard(int b) {
  State& state = buckets_[b];
  wait_for_comm();
  if (state.holds == Shard::summed) return state.shard;
  if (!state.shard.defined()) {
    ensure_shard(b, open(b));
    release(*std::exchange(state.whole, nullptr));
  }
  kernels_.zero(state.shard);
  kernels_.zero(sum_into(b, state.tiles, 0).norms);
  state.holds = Shard::summed;
  state.sums = 1;
  return state.shard;
}

void GradientStore::measure(int parameter) {
  for (const OwnedSlice& slice : table_[parameter].owned) {
    shard(slice.bucket);
    kernels_.accumulate(sum_into(slice.bucket, tiles_of_[parameter], 1), {});
  }
}

void GradientStore::sum_norms() {
  std::vector<View> stale;
  for (int b = 0; b < plan_.bucket_count(); ++b) {
    if (buckets_[b].holds != Shard::stale) continue;
    stale.push_back(sum_into(b, buckets_[b].tiles, 0).norms);
    buckets_[b].holds = Shard::empty;
  }
  // On the comm lane this follows the reduces with no wait of its own.
  comm_.launch(SpanKind::norm, -1, norms_, *comm_done_, [this, stale = std::move(stale)](Group& group) {
    for (const View& view : stale) kernels_.zero(view);
    kernels_.fold(tile_norms_, device_tiles_of_, norms_);
    group.all_reduce(norms_, norms_.count / 3);
  });
  comm_busy_ = true;
}

void GradientStore::sum_norms(int parameter) {
  comm_.launch(SpanKind::norm, -1, norms_of_one_, *comm_done_, [this, parameter](Group& group) {
    constexpr std::int64_t kBytes = sizeof(Interval);
    kernels_.fold(tile_norms_, device_tiles_of_.part(parameter * kBytes, kBytes), norms_of_one_);
    group.all_reduce(norms_of_one_, 1);
    for (int kind = 0; kind < 3; ++kind)
      kernels_.pack(norms_.part(kind * norms_.count / 3 + parameter, 1), norms_of_one_.part(kind, 1), false);
  });
  comm_busy_ = true;
}

const View& GradientStore::norms() {
  wait_for_comm();
  return norms_;
}

void GradientStore::discard(const std::vector<bool>& parameters) {
  const auto is_discarded = [&](const Slice& slice) { return parameters[slice.parameter]; };
  for (int b = 0; b < plan_.bucket_count(); ++b) {
    State& state = buckets_[b];
    const std::vector<Slice>& slices = plan_.bucket(b).slices;
    if (std::ranges::all_of(slices, is_discarded)) {
      if (state.whole != nullptr) release(*std::exchange(state.whole, nullptr));
      if (state.holds == Shard::summed) state.holds = Shard::stale;
      continue;
    }
    if (std::ranges::none_of(slices, is_discarded)) continue;
    for (int s = 0; s < std::ssize(slices) && is_open(b); ++s) {
      if (is_discarded(slices[s])) kernels_.zero(claim({b, s}).view);
    }
    if (state.holds != Shard::summed) continue;
    for (const Slice& slice : plan_.owned(b, table_.rank())) {
      if (!is_discarded(slice)) continue;
      kernels_.zero(shard(b).part(slice.offset, slice.padded));
      kernels_.zero(sum_into(b, tiles_of_[slice.parameter], 0).norms);
    }
  }
  for_each_run(parameters, [&](int first, int count) {
    if (count == table_.count()) return kernels_.zero(norms());
    for (int kind = 0; kind < 3; ++kind) kernels_.zero(norms().part(kind * table_.count() + first, count));
  });
}

void GradientStore::count(Memory& memory) const {
  for (const State& state : buckets_) {
    if (!state.in_place) count_view(state.shard, memory, memory.gradients);
  }
  for (const View* view : {&device_tiles_, &device_tiles_of_, &tile_norms_, &norms_, &norms_of_one_})
    memory.scratch += view->held_bytes();
}

}  // namespace shardline
