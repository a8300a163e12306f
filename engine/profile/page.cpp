// The HTML report: no script, and no request to anywhere.
#include <algorithm>
#include <cmath>
#include <utility>

#include "engine/profile/recording.h"
#include "engine/util/text.h"

namespace shardline {
namespace {

constexpr std::size_t kStepsDrawn = 2;
constexpr std::size_t kRanksDrawn = 8;
constexpr std::size_t kBucketsListed = 200;
constexpr double kLeft = 130;
constexpr double kWidth = 960;
constexpr double kLane = 24;

constexpr std::string_view kHead = R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>shardline profile</title>
<style>
body{font:15px/1.45 system-ui,sans-serif;color:#1c2430;background:#fff;max-width:1100px;margin:24px auto;padding:0 16px}
h1{font-size:22px;margin:0}h2{font-size:16px;margin:24px 0 6px}p,.key{color:#556070;margin:4px 0}
.figures{display:flex;flex-wrap:wrap;gap:10px;margin:14px 0}
.figures div{flex:1;background:#f2f4f7;border-radius:6px;padding:8px 12px;white-space:nowrap}
.figures b{display:block;font-size:20px}
svg{width:100%;font-size:12px}rect{fill:var(--c);stroke:#fff;stroke-width:.4}line{stroke:#d5dae1}
i{display:inline-block;height:11px;width:11px;background:var(--c)}.key i{margin:0 4px 0 12px}
table{border-collapse:collapse;width:100%}td,th{text-align:left;padding:2px 12px 2px 0;border-bottom:1px solid #e6e9ee}
td{overflow-wrap:anywhere}
.forward{--c:#a9c4e4}.backward{--c:#6f9bd1}.update{--c:#3b5f8f}.wait,.agree{--c:#e5322d}
.reduce_scatter{--c:#3e9c7b}.all_gather{--c:#9ad1b0}.norm,.broadcast,.all_to_all,.fence{--c:#8a93a0}
.upload{--c:#e0a93b}.download{--c:#b07cc6}
</style>
)";

std::string escaped(std::string_view raw) {
  std::string html;
  for (const char c : printable(raw)) {
    html += std::string_view("&<>\"'").find(c) == std::string_view::npos ? std::string(1, c)
                                                                         : text("&#{};", static_cast<int>(c));
  }
  return html;
}

std::string figures(const Summary& s) {
  const auto one = [](std::string_view name, const std::string& value) {
    return text("<div>{}<b>{}</b></div>", name, value);
  };
  const auto ms = [](double value) { return text("{:.1f} ms", value); };
  return "<div class=figures>" + one("step", ms(s.step_ms)) + one("compute", ms(s.compute_ms)) +
         one("communication", ms(s.communication_ms)) + one("exposed", ms(s.exposed_ms)) +
         one("overlap", text("{:.0f} %", 100 * s.overlap)) + one("waiting for peers", ms(s.peer_wait_ms)) +
         one("on the wire", bytes_text(s.bandwidth) + "/s") + "</div>\n";
}

/// The last steps, which are past any warm-up, or all there is if no step ended.
std::pair<double, double> window(const std::vector<Span>& spans) {
  std::vector<Span> shown;
  std::ranges::copy_if(spans, std::back_inserter(shown),
                       [](const Span& s) { return s.kind == SpanKind::step; });
  if (shown.size() > kStepsDrawn) shown.erase(shown.begin(), shown.end() - kStepsDrawn);
  if (shown.empty()) shown = spans;
  if (shown.empty()) return {0, 1};
  const double begin = std::ranges::min(shown, {}, &Span::begin).begin;
  return {begin, std::max(std::ranges::max(shown, {}, &Span::end).end, begin + 1e-3)};
}

std::string timeline(const Recording& recording, int slowest) {
  const auto [begin, end] = window(recording.ranks[recording.rank]);
  const auto x = [&](double time) {
    return kLeft + kWidth * std::clamp((time - begin) / (end - begin), 0.0, 1.0);
  };
  std::string shapes;
  double y = 22;
  for (std::size_t rank = 0; rank < recording.ranks.size(); ++rank) {
    if (recording.ranks[rank].empty() || (rank >= kRanksDrawn && std::cmp_not_equal(rank, slowest))) continue;
    shapes += text("<text y={0}>rank {2} compute</text><text y={1}>rank {2} comm</text>\n", y + 16,
                   y + kLane + 16, rank);
    // Spans are in the order in which they began, so a wait is drawn over the work around it.
    for (const Span& span : recording.ranks[rank]) {
      if (span.kind == SpanKind::step || span.end < begin || span.begin > end) continue;
      shapes +=
          text("<rect class={} x={:.2f} y={} width={:.2f} height={}><title>{}: {:.3f} ms</title></rect>\n",
               name_of(span.kind), x(span.begin), y + (is_communication(span.kind) ? kLane : 0),
               x(span.end) - x(span.begin), kLane - 2, label_of(span), span.end - span.begin);
    }
    y += 2 * kLane + 10;
  }
  std::string axis;
  for (int tick = 0; tick < 8; ++tick) {
    const double offset = (end - begin) * tick / 8;
    axis +=
        text("<line x1={0:.1f} x2={0:.1f} y1=4 y2={1}></line><text x={0:.1f} dx=4 y=14>{2:.1f} ms</text>\n",
             x(begin + offset), y, offset);
  }
  std::string key = "<div class=key>";
  for (const std::string_view kind :
       {"forward", "backward", "update", "reduce_scatter", "all_gather", "upload", "download"}) {
    key += text("<i class={0}></i>{0}", kind);
  }
  return text(
      "<h2>Timeline</h2>{}<i class=wait></i><b>exposed: compute waits</b></div>\n"
      "<svg role=img aria-label=Timeline viewBox=\"0 0 {} {}\">\n{}{}</svg>\n",
      key, kLeft + kWidth, y, axis, shapes);
}

std::string bar(std::string_view kind, double value, double most) {
  return text("<i class={} style=\"width:{:.0f}px\"></i> ", kind, most > 0 ? 200 * value / most : 0);
}

std::string memory_table(const Memory& memory) {
  std::string html = "<h2>Memory on this rank</h2><table>\n";
  for (const auto& [name, bytes] : {std::pair("parameters", memory.parameters),
                                    {"gradients", memory.gradients},
                                    {"optimizer", memory.optimizer},
                                    {"scratch", memory.scratch},
                                    {"total", memory.total},
                                    {"offloaded", memory.host}}) {
    const auto size = static_cast<double>(bytes);
    html += text("<tr><td style=\"width:120px\">{}<td>{}{}\n", name,
                 bar("backward", size, static_cast<double>(std::max(memory.total, memory.host))),
                 bytes_text(size));
  }
  return html + "</table>\n";
}

std::string bucket_table(const Summary& s) {
  std::vector<std::size_t> order(s.buckets.size());
  for (std::size_t b = 0; b < order.size(); ++b) order[b] = b;
  std::ranges::stable_sort(order, std::greater(), [&](std::size_t b) { return s.buckets[b].exposed_ms; });
  order.resize(std::min(order.size(), kBucketsListed));
  std::string html =
      "<h2>Buckets, most exposed "
      "first</h2><table>\n<tr><th>bucket<th>size<th>communication<th>exposed<th>parameters\n";
  for (const std::size_t b : order) {
    const Summary::Bucket& bucket = s.buckets[b];
    html += text("<tr><td>{}<td>{}<td>{:.2f} ms<td>{}{:.2f} ms<td>{}\n", b,
                 bytes_text(static_cast<double>(bucket.bytes)), bucket.communication_ms,
                 bar("wait", bucket.exposed_ms, s.buckets[order.front()].exposed_ms), bucket.exposed_ms,
                 escaped(bucket.parameters));
  }
  return html + "</table>\n";
}

}  // namespace

std::string page_html(const Recording& recording) {
  const Summary summary = summarize(recording);
  const Options& options = recording.options;
  std::string html(kHead);
  html += text(
      "<h1>shardline profile</h1><p>Rank {} of {} on {}, over {}. Stage {}, {}, overlap {}. Means of {} "
      "steps; rank {} is the slowest.</p>\n",
      recording.rank, recording.ranks.size(), escaped(recording.device), escaped(recording.transport),
      options.stage, name_of(options.precision), name_of(options.overlap), summary.steps,
      summary.slowest_rank);
  html += figures(summary) + "<ul>";
  for (const std::string& advice : summary.advice) html += "<li>" + escaped(advice) + "\n";
  return html + "</ul>" + timeline(recording, summary.slowest_rank) + memory_table(recording.memory) +
         bucket_table(summary) + "</html>\n";
}

}  // namespace shardline
