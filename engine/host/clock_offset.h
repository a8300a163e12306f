#pragma once

#include <atomic>

namespace shardline {

/// Estimates how far the hub's clock is ahead of this host's, from the round trips of heartbeats.
class ClockOffset {
 public:
  /// A message left at `sent` and came back at `received`. In between, the hub's clock showed `remote`.
  void observe(double sent, double remote, double received) {
    // The quickest round trip bounds the error best. The record ages, so that the offset follows drift.
    quickest_ *= 1.01;
    if (received - sent > quickest_) return;
    quickest_ = received - sent;
    seconds_ = remote - (sent + received) / 2;
  }

  /// Any thread may read it.
  [[nodiscard]] double seconds() const { return seconds_; }

 private:
  double quickest_ = 1e9;
  std::atomic<double> seconds_ = 0;
};

}  // namespace shardline
