#include <algorithm>
#include <cmath>

#include "engine/profile/recording.h"
#include "engine/util/text.h"

namespace shardline {
namespace {

/// The time covered by some spans, as sorted intervals that do not touch.
class Cover {
 public:
  template <class Pick>
  Cover(const std::vector<Span>& spans, const Pick& pick) {
    std::vector<std::pair<double, double>> all;
    for (const Span& span : spans) {
      if (pick(span.kind)) all.emplace_back(span.begin, span.end);
    }
    std::ranges::sort(all);
    for (const auto& [begin, end] : all) {
      if (parts_.empty() || begin > parts_.back().second) parts_.emplace_back(begin, end);
      parts_.back().second = std::max(parts_.back().second, end);
    }
  }

  [[nodiscard]] double within(double begin, double end) const {
    double total = 0;
    auto part = std::ranges::upper_bound(parts_, begin, {}, &std::pair<double, double>::second);
    for (; part != parts_.end() && part->first < end; ++part) {
      total += std::min(end, part->second) - std::max(begin, part->first);
    }
    return total;
  }
  [[nodiscard]] double total() const { return within(-HUGE_VAL, HUGE_VAL); }

 private:
  std::vector<std::pair<double, double>> parts_;
};

bool is_step(SpanKind kind) { return kind == SpanKind::step; }
bool is_work_or_wait(SpanKind kind) { return !is_step(kind) && !is_communication(kind); }

std::vector<double> collective_times(const std::vector<Span>& spans) {
  std::vector<double> times;
  for (const Span& span : spans) {
    if (lane_of(span.kind) == Lane::comm) times.push_back(span.end - span.begin);
  }
  return times;
}

/// Lowers each of `shortest` to the time at the same place in `times`, if there is one.
void keep_shorter(std::vector<double>& shortest, const std::vector<double>& times) {
  for (std::size_t k = 0; k < std::min(times.size(), shortest.size()); ++k) {
    shortest[k] = std::min(shortest[k], times[k]);
  }
}

/// The rank that spends most of a step on its own work is the one that the others wait for.
int slowest_rank(const Recording& recording) {
  int slowest = recording.rank;
  double most = 0;
  for (int rank = 0; rank < std::ssize(recording.ranks); ++rank) {
    const auto& spans = recording.ranks[rank];
    const double busy = Cover(spans, is_step).total() - Cover(spans, is_wait).total();
    if (busy <= most) continue;
    most = busy;
    slowest = rank;
  }
  return slowest;
}

double share(double part, double whole) { return whole > 0 ? std::clamp(part / whole, 0.0, 1.0) : 0; }

}  // namespace

double Recording::origin() const {
  double first = HUGE_VAL;
  for (const auto& spans : ranks) {
    for (const Span& span : spans) first = std::min(first, span.begin);
  }
  return first;
}

Comparison compare_ranks(const Recording& recording) {
  if (recording.comparison) return *recording.comparison;
  // A collective cannot end before its last rank has begun it, so that rank's time, the shortest, is the
  // time on the wire. This needs no common clock.
  std::vector<double> shortest = collective_times(recording.ranks[recording.rank]);
  for (const auto& spans : recording.ranks) keep_shorter(shortest, collective_times(spans));
  return {shortest, slowest_rank(recording),
          std::ranges::count_if(recording.ranks, &std::vector<Span>::empty)};
}

Summary summarize(const Recording& recording) {
  const std::vector<Span>& spans = recording.ranks[recording.rank];
  const Cover waiting(spans, is_wait);
  const Cover engaged(spans, is_work_or_wait);
  Summary s;
  s.buckets = recording.buckets;
  s.steps = std::ranges::count_if(spans, is_step, &Span::kind);
  const double per_step = 1.0 / static_cast<double>(std::max<std::int64_t>(s.steps, 1));
  s.exposed_ms = waiting.total() * per_step;
  s.compute_ms = engaged.total() * per_step - s.exposed_ms;
  s.step_ms = (s.steps > 0 ? Cover(spans, is_step) : engaged).total() * per_step;

  double hidden = 0;
  double reducing = 0;
  double reducing_hidden = 0;
  double bytes = 0;
  double copying_hidden = 0;
  // The last step's gathers go on after the profile, which cannot tell what runs beside them there.
  double beyond = 0;
  double last_end = s.steps > 0 ? -HUGE_VAL : HUGE_VAL;
  for (const Span& span : spans) last_end = is_step(span.kind) ? std::max(last_end, span.end) : last_end;
  for (const Span& span : spans) {
    if (!is_communication(span.kind)) continue;
    const double length = (span.end - span.begin) * per_step;
    const double exposed = waiting.within(span.begin, span.end) * per_step;
    const double covered = engaged.within(span.begin, span.end) * per_step - exposed;
    (is_copy(span.kind) ? s.copy_ms : s.communication_ms) += length;
    (is_copy(span.kind) ? copying_hidden : hidden) += covered;
    if (span.kind == SpanKind::all_gather)
      beyond += std::max(0.0, span.end - std::max(span.begin, last_end)) * per_step;
    double& copied = span.kind == SpanKind::upload ? s.uploaded_bytes : s.downloaded_bytes;
    (is_copy(span.kind) ? copied : bytes) += static_cast<double>(span.bytes) * per_step;
    if (span.kind == SpanKind::reduce_scatter) {
      reducing += length;
      reducing_hidden += covered;
    }
    if (span.bucket >= 0) {
      s.buckets.at(span.bucket).communication_ms += length;
      s.buckets.at(span.bucket).exposed_ms += exposed;
    }
  }
  s.overlap = share(hidden, s.communication_ms - beyond);
  s.reduce_overlap = share(reducing_hidden, reducing);
  s.copy_overlap = share(copying_hidden, s.copy_ms);
  const Comparison all = compare_ranks(recording);
  std::vector<double> on_wire = collective_times(spans);
  keep_shorter(on_wire, all.wire_ms);
  for (const double time : on_wire) s.wire_ms += time * per_step;
  const Cover agreeing(spans, [](SpanKind kind) { return kind == SpanKind::agree; });
  s.peer_wait_ms = std::max(0.0, s.communication_ms - s.wire_ms) + agreeing.total() * per_step;
  s.bandwidth = s.wire_ms > 0 ? 1e3 * bytes / s.wire_ms : 0;
  s.slowest_rank = all.slowest_rank;
  s.advice = advise(s, recording);
  return s;
}

std::string Summary::table() const {
  constexpr std::size_t kBucketsShown = 5;
  const auto ms = [](double value) { return text("{:9.2f} ms", value); };
  std::vector<std::vector<std::string>> figures{
      {"step", ms(step_ms), text("mean of {}", steps)},
      {"compute", ms(compute_ms)},
      {"communication", ms(communication_ms),
       text("{:.2f} ms on the wire, at {}/s", wire_ms, bytes_text(bandwidth))},
      {"exposed", ms(exposed_ms)},
      {"overlap", text("{:9.0f} %", 100 * overlap), text("{:.0f} % of the reduce", 100 * reduce_overlap)},
      {"waiting for peers", ms(peer_wait_ms), text("rank {} is the slowest", slowest_rank)},
  };
  if (copy_ms > 0) {
    figures.push_back({"copies", ms(copy_ms),
                       text("{:.0f} % hidden; {} up and {} down", 100 * copy_overlap,
                            bytes_text(uploaded_bytes), bytes_text(downloaded_bytes))});
  }
  std::vector<std::size_t> worst(buckets.size());
  for (std::size_t b = 0; b < worst.size(); ++b) worst[b] = b;
  std::ranges::stable_sort(worst, std::greater(), [&](std::size_t b) { return buckets[b].exposed_ms; });
  worst.resize(std::min(worst.size(), kBucketsShown));
  std::vector<std::vector<std::string>> rows{{"bucket", "size", "     exposed", "parameters"}};
  for (const std::size_t b : worst) {
    rows.push_back({std::to_string(b), bytes_text(static_cast<double>(buckets[b].bytes)),
                    ms(buckets[b].exposed_ms), buckets[b].parameters});
  }
  return table_text(figures) + "\n" + table_text(rows) + "\n" + joined(advice, "\n") + "\n";
}

}  // namespace shardline
