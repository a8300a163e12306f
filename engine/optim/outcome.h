#pragma once

#include "engine/shard/communicator.h"
#include "shardline/step_result.h"

namespace shardline {

/// The control block of one step, on its way from the device to the host.
class Outcome {
 public:
  /// For a step that the hosts skipped.
  explicit Outcome(const kernels::Control& control);
  Outcome(Kernels& kernels, Communicator& comm);

  /// Starts copying `control` from the device.
  void fetch(const View& control);
  [[nodiscard]] bool ready() const { return !arrived_ || arrived_->done(); }
  /// Waits for the device if need be.
  const kernels::Control& get();

 private:
  Watchdog* watchdog_ = nullptr;
  View control_;
  std::unique_ptr<Event> arrived_;
  bool unread_ = false;
};

}  // namespace shardline
