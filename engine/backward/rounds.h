#pragma once

#include "engine/backward/gradients.h"
#include "engine/shard/flags.h"

namespace shardline {

/// With `uneven`, the ranks meet before each pass. One that has no pass left comes to these rounds when it
/// reads a gradient or steps, and makes an empty pass in each. So all send the same buckets, and count the
/// same passes.
struct Round {
  // Each is set if it is so on any rank.
  bool passes = false;
  bool weighted = false;
  bool last = false;
  bool reads = false;
  bool unfinished = false;  ///< The gradients that a rank reads.

  static void flags(auto& self, auto& visit) {
    visit(self.passes, self.weighted, self.last, self.reads, self.unfinished);
  }

  /// Collective. All ranks are in the same call here, whatever their programs have called.
  [[nodiscard]] static Call call(const Communicator& comm) { return {"backward()", comm.call().timeout}; }
  [[nodiscard]] Round agreed(const Communicator& comm, std::int64_t engine) const;
};

}  // namespace shardline
