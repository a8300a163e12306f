#pragma once

#include <cstdint>
#include <string>

namespace shardline {

/// An exception as data, so that it can travel to another rank.
struct Failure {
  enum class Kind : std::uint8_t { none, placement, checkpoint, other };
  Kind kind = Kind::none;
  std::string message;

  /// Of the exception being handled.
  static Failure current();
  /// Throws on `rank` what `origin` failed with.
  [[noreturn]] void raise(int rank, int origin) const;

  static void fields(auto& self, auto& visit) { visit(self.kind, self.message); }
};

}  // namespace shardline
