#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace shardline {

/// An exception as data, so that it can travel to another rank.
struct Failure {
  enum class Kind : std::uint8_t { none, placement, checkpoint, other };
  Kind kind = Kind::none;
  std::string message;

  /// Of the exception being handled. One for lack of device memory first gets memory_advice() added to it.
  static Failure current();
  /// Throws on `rank` what `origin` failed with.
  [[noreturn]] void raise(int rank, int origin) const;

  static void fields(auto& self, auto& visit) { visit(self.kind, self.message); }
};

using MemoryAdvisor = std::function<std::vector<std::string>()>;
/// `advisor` is asked for as long as it lives.
void add_memory_advisor(const std::shared_ptr<MemoryAdvisor>& advisor);
/// The lines that this process's engines have for a rank that has run out of device memory.
std::vector<std::string> memory_advice();

}  // namespace shardline
