// Advisory locks. The kernel releases them when their process dies. Where a file system has no
// locks, every attempt succeeds, so the safety of data must not rest on them.
#pragma once

#include <filesystem>
#include <optional>

#include "engine/util/descriptor.h"

namespace shardline {

/// Makes the writers of one file or folder take turns. The lock file exists only while it is held.
class WriterLock {
 public:
  /// Throws FileError if another writer still holds the lock for `target` after `patience` seconds.
  WriterLock(const std::filesystem::path& target, double patience);
  WriterLock(const WriterLock&) = delete;
  WriterLock& operator=(const WriterLock&) = delete;
  ~WriterLock();

 private:
  std::filesystem::path path_;
  Descriptor fd_;
};

/// Tells lock_for_removal() that the open file is being read, until it is closed. False if its
/// removal has begun.
bool lock_for_reading(const Descriptor& file);

/// Nothing while the file is being read. Otherwise readers stay out as long as the result lives.
std::optional<Descriptor> lock_for_removal(const std::filesystem::path& path);

}  // namespace shardline
