// What a profile holds. Plain data.
#pragma once

#include <optional>

#include "engine/device/streams.h"
#include "shardline/memory.h"
#include "shardline/profile.h"

namespace shardline {

enum class SpanKind : std::uint8_t {
  step,
  forward,
  backward,
  update,
  wait,   ///< Compute stands until a collective or a copy has ended.
  agree,  ///< Compute stands until the hosts have compared their steps.
  reduce_scatter,
  all_gather,
  norm,
  broadcast,
  all_to_all,
  fence,
  upload,  ///< A copy of weights from their shards, or of offloaded memory, to the device.
  download,
};

constexpr bool is_communication(SpanKind kind) { return kind >= SpanKind::reduce_scatter; }
constexpr bool is_copy(SpanKind kind) { return kind >= SpanKind::upload; }
constexpr Lane lane_of(SpanKind kind) {
  if (is_copy(kind)) return kind == SpanKind::upload ? Lane::upload : Lane::download;
  return is_communication(kind) ? Lane::comm : Lane::compute;
}
constexpr bool is_wait(SpanKind kind) { return kind == SpanKind::wait || kind == SpanKind::agree; }
const char* name_of(SpanKind kind);

struct Span {
  SpanKind kind = SpanKind::step;
  double begin = 0;  ///< Milliseconds on rank 0's clock.
  double end = 0;
  int bucket = -1;
  std::int64_t bytes = 0;  ///< Sent by this rank.

  static void fields(auto& self, auto& visit) {
    visit(self.kind, self.begin, self.end, self.bucket, self.bytes);
  }
};

/// "reduce_scatter 3".
std::string label_of(const Span& span);

/// What can be known only from the spans of all ranks.
struct Comparison {
  std::vector<double> wire_ms;  ///< Of each collective in turn, the shortest time that any rank spent in it.
  int slowest_rank = 0;
  std::int64_t silent_ranks = 0;  ///< Those that sent no spans.

  static void fields(auto& self, auto& visit) { visit(self.wire_ms, self.slowest_rank, self.silent_ranks); }
};

struct Recording {
  int rank = 0;
  /// Each rank's spans in the order in which they began. Empty for a rank whose spans are not here.
  std::vector<std::vector<Span>> ranks;
  std::optional<Comparison> comparison;  ///< Rank 0's, in a job too large to send all spans to all ranks.
  std::vector<Summary::Bucket> buckets;  ///< Their names and sizes.
  Options options;                       ///< With the bucket size that was chosen.
  Memory memory;
  std::string device;
  std::string transport;
  std::string reason_to_wait;  ///< See ParameterStore::reason_to_wait().

  /// When the first span of any rank began.
  [[nodiscard]] double origin() const;
};

class Team;
/// Sends this rank's spans to the other ranks of the job, and fills in `rank`, `ranks` and `comparison`.
/// Not collective: it waits a few seconds at most for ranks that share under the same `key`.
void share_spans(Recording& recording, const Team& team, const std::string& key, std::vector<Span> own);

Comparison compare_ranks(const Recording& recording);
Summary summarize(const Recording& recording);
std::vector<std::string> advise(const Summary& summary, const Recording& recording);
std::string trace_json(const Recording& recording);
std::string page_html(const Recording& recording);

}  // namespace shardline
