#pragma once

#include "engine/checkpoint/safetensors.h"

namespace shardline {

/// The host memory that holds a rank's tensors during a background save. One save hands it to the
/// next, because faulting in new pages takes several times as long as the copy.
class Snapshot {
 public:
  Snapshot() = default;
  Snapshot(const Snapshot&) = delete;
  Snapshot& operator=(const Snapshot&) = delete;
  ~Snapshot();

  /// Copies the tensors, and makes them produce the copies, which are valid until release().
  void take(std::vector<OutgoingTensor>& tensors);
  /// Lets the kernel take the pages back whenever it is short of memory.
  void release() const;

 private:
  void reserve(std::int64_t bytes);

  char* start_ = nullptr;
  std::int64_t bytes_ = 0;
};

}  // namespace shardline
