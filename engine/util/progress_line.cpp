#include "engine/util/progress_line.h"

#include <utility>

#include "engine/util/clock.h"
#include "engine/util/text.h"

namespace shardline {
namespace {

thread_local ProgressLine* current_line = nullptr;

}  // namespace

ProgressLine::ProgressLine(bool shown, std::string work, std::int64_t total, int descriptor,
                           double quiet_seconds)
    : work_(std::move(work)),
      total_(total),
      descriptor_(descriptor),
      began_(seconds_now()),
      due_(began_ + quiet_seconds),
      outer_(std::exchange(current_line, shown && ::isatty(descriptor_) != 0 ? this : nullptr)) {}

// NOLINTNEXTLINE(bugprone-exception-escape): only if a line of text finds no memory
ProgressLine::~ProgressLine() {
  current_line = outer_;
  if (drawn_) draw("\n");
}

void ProgressLine::advance(std::int64_t bytes) {
  if (current_line == nullptr) return;
  current_line->done_ += bytes;
  if (seconds_now() >= current_line->due_) current_line->draw("");
}

void ProgressLine::draw(std::string_view end) {
  constexpr double kSecondsBetween = 0.25;
  const auto done = static_cast<double>(done_);
  const auto total = static_cast<double>(total_);
  const double now = seconds_now();
  const std::string share =
      end.empty() && done <= total ? text(" of {} ({:.0f} %)", bytes_text(total), 100 * done / total) : "";
  const std::string line = text("\rshardline: {}: {}{}, {}/s\x1b[K{}", work_, bytes_text(done), share,
                                bytes_text(done / (now - began_)), end);
  drawn_ = ::write(descriptor_, line.data(), line.size()) > 0;
  due_ = now + kSecondsBetween;
}

}  // namespace shardline
