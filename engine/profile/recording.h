// What a profile holds. Plain data.
#pragma once

#include <optional>

#include "shardline/memory.h"
#include "shardline/profile.h"

namespace shardline {

enum class SpanKind : std::uint8_t {
  step,
  forward,
  backward,
  update,
  wait,   ///< Compute stands until a collective has ended.
  agree,  ///< Compute stands until the hosts have compared their steps.
  reduce_scatter,
  all_gather,
  norm,
  broadcast,
};

constexpr bool is_communication(SpanKind kind) { return kind >= SpanKind::reduce_scatter; }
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

struct Recording {
  int rank = 0;
  /// Each rank's spans in the order in which they began. Empty for a rank that sent none.
  std::vector<std::vector<Span>> ranks;
  std::vector<Summary::Bucket> buckets;  ///< Their names and sizes.
  Options options;                       ///< With the bucket size that was chosen.
  Memory memory;
  std::string device;
  std::string transport;

  /// When the first span of any rank began.
  [[nodiscard]] double origin() const;
};

Summary summarize(const Recording& recording);
std::vector<std::string> advise(const Summary& summary, const Recording& recording);
std::string trace_json(const Recording& recording);
std::string page_html(const Recording& recording);

}  // namespace shardline
