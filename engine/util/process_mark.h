#pragma once

#include <unistd.h>

namespace shardline {

/// Remembers the process that made it. A forked child, such as a data loader's worker, gets a copy of
/// every object but none of the threads, so it must not wait for those threads or take their locks.
class ProcessMark {
 public:
  [[nodiscard]] bool inherited() const { return ::getpid() != maker_; }

 private:
  pid_t maker_ = ::getpid();
};

}  // namespace shardline
