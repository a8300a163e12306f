#include "engine/weights/weight_edits.h"

#include "engine/shard/flags.h"
#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {

void WeightEdits::add(const Item& item) {
  if (item.tensor.numel() > 0 && !item.local) weights_.push_back({item});
}

void WeightEdits::watch() {
  for (Weight& weight : weights_) weight.watch.start(weight.item.tensor);
}

WeightEdits::Report WeightEdits::report() const {
  Report report;
  for (const Weight& weight : weights_) {
    const WriteWatch::Sign sign = weight.watch.sign(weight.item.tensor);
    report.written.push_back(sign == WriteWatch::Sign::write);
    report.pointed_to.push_back(sign == WriteWatch::Sign::pointer);
    report.untouched.push_back(sign == WriteWatch::Sign::none);
  }
  return report;
}

void WeightEdits::verify(const Report& on_any_rank, std::int64_t step) {
  constexpr std::int64_t kHabit = 16;
  constexpr std::int64_t kLongestPause = 64;
  if (partition_.team.size() == 1) return;
  Fingerprints now;
  Fingerprints later;
  for (std::size_t w = 0; w < weights_.size(); ++w) {
    if (!on_any_rank.written[w] && !on_any_rank.pointed_to[w]) continue;
    Weight& weight = weights_[w];
    bool habitual = false;
    if (!on_any_rank.untouched[w]) {
      const std::int64_t pause = step - std::exchange(weight.last_step, step);
      weight.in_a_row = pause > 1 ? 1 : weight.in_a_row + pause;
      habitual = pause > 0 && pause <= kHabit;
      // Compiled code points to every weight in every step, and should not pay for a pass over them.
      if (!on_any_rank.written[w] && weight.in_a_row > kHabit && weight.in_a_row % kLongestPause != 0)
        continue;
    }
    (habitual && !partition_.job.device.is_cpu() ? later : now)
        .add_bytes(weight.item.name, weight.item.tensor);
  }
  require_alike(now);
  partition_.late.start(later);
}

void WeightEdits::verify_now(bool frozen_only) {
  if (partition_.team.size() == 1) return;
  Report all = report();
  FlagReader(partition_.team.reduce(partition_.comm.call(), {flags_of(all)}).flags)(all);
  Fingerprints written;
  for (std::size_t w = 0; w < weights_.size(); ++w) {
    const Item& item = weights_[w].item;
    if ((all.written[w] || all.pointed_to[w]) && !(frozen_only && partition_.table.index_of(item.tensor)))
      written.add_bytes(item.name, item.tensor);
  }
  require_alike(written);
}

void WeightEdits::require_alike(const Fingerprints& weights) const {
  const auto difference =
      weights.empty() ? std::nullopt : weights.compare(partition_.team, partition_.comm.call());
  if (!difference) return;
  throw RankError(
      text("RankError on rank {}: {} was written, and now differs between rank 0 and rank {}.\nWrite the "
           "same values "
           "on all ranks. A write that depends on the batch, as an Embedding's max_norm makes in forward, "
           "cannot be "
           "the same: make it on the whole weight after each step.",
           partition_.team.rank(), difference->name, difference->rank));
}

}  // namespace shardline
