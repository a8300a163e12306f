#include <algorithm>
#include <cmath>

#include "engine/plan/stage.h"
#include "engine/profile/recording.h"
#include "engine/util/text.h"

namespace shardline {
namespace {

/// Copies in forward and backward can hide behind them. Those of the update have nothing to hide behind,
/// since the update needs the norm of all gradients, and the next forward needs the update.
void advise_on_copies(const Summary& s, const Recording& recording, std::vector<std::string>& advice) {
  std::vector<Span> spans = recording.ranks[recording.rank];
  std::ranges::stable_sort(spans, {}, &Span::begin);
  struct Phase {
    double waiting = 0;
    double uploading = 0;
  };
  Phase passes;
  Phase update;
  Phase* phase = &passes;
  for (const Span& span : spans) {
    if (span.kind == SpanKind::step) phase = &passes;
    if (span.kind == SpanKind::update) phase = &update;
    const double ms = (span.end - span.begin) / static_cast<double>(s.steps);
    if (span.kind == SpanKind::wait) phase->waiting += ms;
    if (span.kind == SpanKind::upload) phase->uploading += ms;
  }
  if (passes.waiting > std::max(passes.uploading, s.step_ms / 2) / 10) {
    // Forward has a third of the compute, and half of the fetches.
    const double factor = std::max(1.1, 1.5 * passes.uploading / s.compute_ms);
    advice.push_back(
        text("Forward and backward wait {:.1f} ms a step for copies. Micro-batches with about {:.1f} times "
             "the tokens "
             "would hide nine tenths of them. Or {}.",
             passes.waiting, factor,
             recording.options.offload == Offload::none
                 ? "raise cache_bytes, or use stage=2 if the weights fit"
                 : "raise cache_bytes, pack frozen weights, or offload less"));
  }
  if (recording.options.offload != Offload::none && update.waiting > s.step_ms / 10) {
    advice.push_back(text(
        "The update waits {:.1f} ms a step for offloaded state, which no compute can hide. With {:.1f} times "
        "the micro-batches in each step, that would be a tenth of it.{}",
        update.waiting, 9 * update.waiting / (s.step_ms - update.waiting),
        recording.options.state_bits == 8 ? "" : " state_bits=8 moves less."));
  }
}

}  // namespace

std::vector<std::string> advise(const Summary& s, const Recording& recording) {
  if (s.steps == 0) return {"No step ended inside the profile. Put whole steps in it."};
  std::vector<std::string> advice;
  if (const std::int64_t silent = compare_ranks(recording).silent_ranks; silent > 0) {
    advice.push_back(
        text("{} of {} ranks sent no spans, so waiting for them counts as time on the wire. "
             "Profile the same steps on all ranks.",
             silent, recording.ranks.size()));
  }
  const auto percent = [&](double ms) { return 100 * ms / s.step_ms; };
  if (const double outside = s.step_ms - s.compute_ms - s.exposed_ms; percent(outside) > 25) {
    advice.push_back(
        text("{:.0f} % of a step is spent outside the engine's calls. Look at data loading, "
             "and call forward and backward through the engine.",
             percent(outside)));
  }
  if (percent(s.exposed_ms) < 5) {
    advice.push_back(text("Only {:.1f} % of a step waits for communication: there is little to gain from it.",
                          percent(s.exposed_ms)));
    return advice;
  }
  const Options& options = recording.options;
  if (options.overlap == Overlap::none) {
    advice.emplace_back("overlap=\"none\" hides nothing. The default hides the reduce behind backward.");
    return advice;
  }

  double reduces = 0;
  double gather_ms = 0;
  for (const Span& span : recording.ranks[recording.rank]) {
    if (span.kind == SpanKind::reduce_scatter) reduces += 1 / static_cast<double>(s.steps);
    if (span.kind == SpanKind::all_gather) {
      gather_ms += (span.end - span.begin) / static_cast<double>(s.steps);
    }
  }
  const auto buckets = static_cast<double>(s.buckets.size());
  const std::size_t before = advice.size();
  if (s.slowest_rank != recording.rank && s.peer_wait_ms > std::max(s.wire_ms, s.exposed_ms / 2)) {
    advice.push_back(
        text("{:.1f} ms a step is spent waiting for peers, most of all rank {}. Even out its "
             "batches, or look at its device.",
             s.peer_wait_ms, s.slowest_rank));
  }
  const bool waits = options.overlap == Overlap::backward || !recording.reason_to_wait.empty();
  if (waits && gather_ms > s.exposed_ms / 3) {
    advice.push_back(
        text("The gather takes {:.1f} ms, with only the update to hide behind{}. overlap=\"full\" runs it "
             "under the "
             "next forward.",
             gather_ms, recording.reason_to_wait.empty() ? "" : ", since " + recording.reason_to_wait));
  }
  if (s.copy_ms * (1 - s.copy_overlap) > s.exposed_ms / 3) advise_on_copies(s, recording, advice);
  if (reduces > 1.5 * buckets) {
    advice.push_back(text(
        "Gradients are reduced {:.0f} times a step. {} reduces them once.", reduces / buckets,
        sharding_of(options.stage).gradients ? "If memory allows, stage=1 with backward(loss, last=False)"
                                             : "backward(loss, last=False) on all but the last micro-batch"));
  }
  if (buckets < 4 && s.communication_ms > s.exposed_ms / 3) {
    advice.push_back(text("With {} buckets, little can leave before backward ends. Try bucket_bytes={}.",
                          s.buckets.size(), options.bucket_bytes / 4));
  } else if (buckets > 64 && s.wire_ms / (reduces + buckets) < 0.1) {
    advice.push_back(text("{} buckets are too small to fill the link. Try bucket_bytes={}.", s.buckets.size(),
                          options.bucket_bytes * 4));
  }
  if (s.wire_ms > s.compute_ms || advice.size() == before) {
    advice.push_back(
        text("{:.0f} % of a step waits for communication. Give each step more compute: a larger "
             "batch, or accumulation with stage=1 and last=False.",
             percent(s.exposed_ms)));
  }
  return advice;
}

}  // namespace shardline
