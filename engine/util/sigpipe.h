#pragma once

#include <pthread.h>

#include <csignal>

namespace shardline {

/// Gloo and the store's server write to sockets without MSG_NOSIGNAL, so a peer's end would kill this rank
/// before it could name that peer. While this lives, such a write just fails: in this thread, and for good
/// in the threads that it starts. The program's own handling of the signal stays as it is.
class SigpipeBlock {
 public:
  SigpipeBlock() {
    ::sigemptyset(&signal_);
    ::sigaddset(&signal_, SIGPIPE);
    ::pthread_sigmask(SIG_BLOCK, &signal_, &before_);
  }
  SigpipeBlock(const SigpipeBlock&) = delete;
  SigpipeBlock& operator=(const SigpipeBlock&) = delete;

  ~SigpipeBlock() {
    const timespec no_wait{};
    ::sigtimedwait(&signal_, nullptr, &no_wait);  // discards one that is pending
    ::pthread_sigmask(SIG_SETMASK, &before_, nullptr);
  }

 private:
  sigset_t signal_{};
  sigset_t before_{};
};

}  // namespace shardline
