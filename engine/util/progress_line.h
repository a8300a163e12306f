#pragma once

#include <unistd.h>

#include <cstdint>
#include <string>

namespace shardline {

/// While it lives, a line on the terminal shows the bytes that this thread reads from files or writes to
/// them. It appears only once the work has taken a while, and never in a log file or a pipe.
class ProgressLine {
 public:
  /// `work` is such as "saving", and short, since the line must not wrap. `total` is in bytes, and zero if it
  /// is not known.
  ProgressLine(bool shown, std::string work, std::int64_t total, int descriptor = STDERR_FILENO,
               double quiet_seconds = 2);
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine();

  static void advance(std::int64_t bytes);

 private:
  void draw(std::string_view end);

  std::string work_;
  std::int64_t total_;
  std::int64_t done_ = 0;
  int descriptor_;
  double began_;
  double due_;
  bool drawn_ = false;
  ProgressLine* outer_;
};

}  // namespace shardline
