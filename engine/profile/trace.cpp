#include <nlohmann/json.hpp>

#include "engine/profile/recording.h"
#include "engine/util/text.h"

namespace shardline {

std::string trace_json(const Recording& recording) {
  using nlohmann::json;
  const double origin = recording.origin();
  std::vector<std::string> events;
  const auto add = [&](const json& event) {
    events.push_back(event.dump(-1, ' ', false, json::error_handler_t::replace));
  };
  for (int rank = 0; rank < std::ssize(recording.ranks); ++rank) {
    if (recording.ranks[rank].empty()) continue;
    const auto name = [&](const char* what, int lane, const std::string& value) {
      add({{"ph", "M"}, {"name", what}, {"pid", rank}, {"tid", lane}, {"args", {{"name", value}}}});
    };
    name("process_name", 0, text("rank {}", rank));
    name("thread_name", 1, "steps");
    name("thread_name", 2, "compute");
    name("thread_name", 3, "communication");
    name("thread_name", 4, "uploads");
    name("thread_name", 5, "downloads");
    for (const Span& span : recording.ranks[rank]) {
      const int lane = span.kind == SpanKind::step ? 1 : 2 + static_cast<int>(lane_of(span.kind));
      json event = {{"ph", "X"},
                    {"name", label_of(span)},
                    {"cat", name_of(span.kind)},
                    {"pid", rank},
                    {"tid", lane},
                    {"ts", 1e3 * (span.begin - origin)},
                    {"dur", 1e3 * (span.end - span.begin)}};
      if (span.bytes > 0) event["args"][is_copy(span.kind) ? "bytes" : "bytes_sent"] = span.bytes;
      if (span.bucket >= 0) event["args"]["parameters"] = recording.buckets.at(span.bucket).parameters;
      add(event);
    }
  }
  return "{\"displayTimeUnit\":\"ms\",\"traceEvents\":[\n" + joined(events, ",\n") + "\n]}\n";
}

}  // namespace shardline
