#pragma once

#include <cstdint>
#include <functional>

namespace shardline {

/// A hash of a sequence of values, for ranks to compare. All ranks run the same build.
class Digest {
 public:
  template <class... Values>
  void add(const Values&... values) {
    ((value_ = (value_ ^ std::hash<Values>()(values)) * kOddMultiplier + 1), ...);
  }
  [[nodiscard]] std::uint64_t value() const { return value_; }

 private:
  static constexpr std::uint64_t kOddMultiplier = 0x9e3779b97f4a7c15;
  std::uint64_t value_ = 0;
};

}  // namespace shardline
