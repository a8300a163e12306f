#include "engine/profile/timeline.h"

#include <array>

#include "engine/util/clock.h"
#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {
namespace {

constexpr std::string_view kPrefix = "shardline::";
constexpr std::array kNames{"shardline::step",           "shardline::forward",    "shardline::backward",
                            "shardline::update",         "shardline::wait",       "shardline::agree",
                            "shardline::reduce_scatter", "shardline::all_gather", "shardline::norm",
                            "shardline::broadcast",      "shardline::all_to_all", "shardline::fence",
                            "shardline::upload",         "shardline::download"};

/// Every rank receives every rank's spans, so the limit falls as the job grows.
std::size_t span_limit(int ranks) { return std::clamp(400'000 / ranks, 1'000, 50'000); }

}  // namespace

const char* name_of(SpanKind kind) { return kNames[static_cast<std::size_t>(kind)] + kPrefix.size(); }

std::string label_of(const Span& span) {
  return span.bucket < 0 ? name_of(span.kind) : text("{} {}", name_of(span.kind), span.bucket);
}

Timeline::Scope::Scope(Timeline& timeline, SpanKind kind, int bucket, std::int64_t bytes)
    : timeline_(timeline), in_torch_(std::in_place, at::RecordScope::USER_SCOPE) {
  const char* name = kNames[static_cast<std::size_t>(kind)];
  if (in_torch_->isActive()) in_torch_->before(name);
  timeline.job_.backend->push_range(name);
  begin({.kind = kind, .bucket = bucket, .bytes = bytes});
}

Timeline::Scope::Scope(Timeline& timeline, SpanKind kind, Unnested /*tag*/) : timeline_(timeline) {
  begin({.kind = kind});
}

void Timeline::Scope::begin(const Span& span) {
  if (!timeline_.recording_) return;
  lane_ = lane_of(span.kind);
  end_ = timeline_.take_event();
  timeline_.add({span, timeline_.mark(lane_), end_});
}

Timeline::Scope::~Scope() {
  if (in_torch_) timeline_.job_.backend->pop_range();
  try {
    if (end_) end_->record(lane_);
  } catch (const std::exception&) {
    timeline_.recording_ = false;  // the device has failed, and its next use will say so
  }
}

std::shared_ptr<Event> Timeline::take_event() {
  constexpr int kBatch = 2048;
  const std::scoped_lock lock(mutex_);
  // Made one at a time, they would settle in the heap's holes, which the CPU's activations reuse.
  if (spare_.empty()) {
    for (int i = 0; i < kBatch; ++i) spare_.push_back(streams_.make_event(true));
  }
  std::shared_ptr<Event> event = std::move(spare_.back());
  spare_.pop_back();
  return event;
}

std::shared_ptr<Event> Timeline::mark(Lane lane) {
  std::shared_ptr<Event> event = take_event();
  event->record(lane);
  return event;
}

void Timeline::add(Entry entry) {
  const std::scoped_lock lock(mutex_);
  const bool ends_step = entry.span.kind == SpanKind::step;
  entries_.push_back(std::move(entry));
  if (ends_step) in_whole_steps_ = entries_.size();
  if (entries_.size() >= span_limit(job_.team.size())) recording_ = false;
}

void Timeline::start() {
  if (open_) throw Error(text("rank {} is profiling already. End that profile first.", job_.team.rank()));
  entries_.reserve(span_limit(job_.team.size()));
  step_began_ = mark(Lane::compute);
  recording_ = open_ = true;
}

void Timeline::end_step() {
  if (!recording_) return;
  const std::shared_ptr<Event> now = mark(Lane::compute);
  add({{.kind = SpanKind::step}, std::exchange(step_began_, now), now});
}

void Timeline::abandon() {
  recording_ = open_ = false;
  entries_ = std::vector<Entry>();
  in_whole_steps_ = 0;
}

std::vector<Span> Timeline::finish() {
  std::vector<Entry> entries = std::move(entries_);
  if (in_whole_steps_ > 0) entries.resize(in_whole_steps_);
  abandon();
  // Only an event that is done has a time.
  streams_.drain();
  // With the device idle, this event and the host's clock show the same moment.
  const std::shared_ptr<Event> anchor = mark(Lane::compute);
  anchor->synchronize();
  const double now =
      1e3 * (seconds_now() + (job_.network.one_machine ? 0 : job_.team.watchdog().clock_offset()));
  std::vector<Span> spans;
  for (auto& [span, begin, end] : entries) {
    span.begin = now - begin->milliseconds_until(*anchor);
    span.end = span.begin + begin->milliseconds_until(*end);
    spans.push_back(span);
  }
  return spans;
}

}  // namespace shardline
