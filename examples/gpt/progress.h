#pragma once

#include <ATen/core/Tensor.h>
#include <fmt/format.h>
#include <unistd.h>

#include <chrono>
#include <iostream>

/// A bar on a terminal, and about twenty plain lines anywhere else.
class Progress {
 public:
  Progress(std::int64_t first, std::int64_t last, std::int64_t tokens_per_step)
      : first_(first), last_(last), tokens_(tokens_per_step) {}

  /// Reads `loss` only when it prints, since that waits for the device.
  void update(std::int64_t step, const at::Tensor& loss) {
    const double elapsed = std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
    const bool due =
        terminal_ ? elapsed - shown_at_ > 0.2 : step % std::max<std::int64_t>(1, last_ / 20) == 0;
    if (!due && step != last_) return;
    shown_at_ = elapsed;
    const double rate = static_cast<double>(step - first_) / elapsed;
    const auto left = static_cast<std::int64_t>(static_cast<double>(last_ - step) / rate);
    const std::string line =
        fmt::format("step {}/{}  loss {:.3f}  {:.0f} tokens/s  {}:{:02} left", step, last_,
                    loss.item<double>(), rate * static_cast<double>(tokens_), left / 60, left % 60);
    if (terminal_) {
      std::cout << fmt::format("\r[{:.<20}] {}\033[K{}", std::string(20 * step / last_, '#'), line,
                               step == last_ ? "\n" : "");
    } else {
      std::cout << line << "\n";
    }
    std::cout.flush();
  }

 private:
  std::int64_t first_;
  std::int64_t last_;
  std::int64_t tokens_;
  bool terminal_ = ::isatty(STDOUT_FILENO) != 0;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  double shown_at_ = 0;
};
