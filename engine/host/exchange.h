#pragma once

#include <optional>

#include "engine/host/protocol.h"
#include "engine/host/wire.h"

namespace shardline {

/// One host collective while the hub collects its parts. Ranks count within the team.
class Exchange {
 public:
  /// The same bytes for some ranks.
  struct Result {
    std::vector<int> ranks;
    std::string bytes;
  };

  /// `first` is the request that arrived first, which is yet to be added.
  Exchange(int size, const Request& first);

  /// Whether `request` is for the same collective as the first.
  [[nodiscard]] bool matches(const Request& request) const;
  void add(int rank, std::string payload);
  [[nodiscard]] bool complete() const { return arrived_ == std::ssize(parts_); }

  /// Once complete, what to send to whom. For a split, there is one result for each new team.
  std::vector<Result> results();

 private:
  void fold(int rank, std::string_view bytes);

  Request first_;  ///< Without its payload.
  std::vector<std::optional<std::string>> parts_;
  int arrived_ = 0;
  PackedBits flags_;  ///< Apart from `reduced_` until the end, so that they are combined by the byte.
  Reduced reduced_;
  int folded_ = 0;
};

}  // namespace shardline
