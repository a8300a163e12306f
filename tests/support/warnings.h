#pragma once

#include <c10/util/Exception.h>

#include <algorithm>

/// Collects this thread's warnings while it lives.
class Warnings final : c10::WarningHandler {
 public:
  [[nodiscard]] std::ptrdiff_t count(std::string_view phrase) const {
    return std::ranges::count_if(
        messages_, [&](const std::string& message) { return message.find(phrase) != std::string::npos; });
  }

 private:
  void process(const c10::Warning& warning) override { messages_.push_back(warning.msg()); }

  std::vector<std::string> messages_;
  c10::WarningUtils::WarningHandlerGuard guard_{this};
};
