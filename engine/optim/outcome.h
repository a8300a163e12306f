#pragma once

#include <deque>

#include "engine/shard/communicator.h"
#include "shardline/step_result.h"

namespace shardline {

/// The host's side of one step: what it sends to the device, and the control block that comes back.
class Outcome {
 public:
  /// For a step that the hosts skipped.
  explicit Outcome(const kernels::Control& control);
  Outcome(Communicator& comm, std::int64_t upload_bytes);

  [[nodiscard]] const View& upload() const { return upload_; }
  /// Starts copying `control` from the device.
  void fetch(const View& control);
  [[nodiscard]] bool ready() const { return !arrived_ || arrived_->done(); }
  /// Waits for the device if need be.
  const kernels::Control& get();

 private:
  Watchdog* watchdog_ = nullptr;
  View upload_;
  View control_;
  std::unique_ptr<Event> arrived_;
  bool unread_ = false;
};

/// Follows the outcomes as the device delivers them, without ever waiting, and reuses their memory.
class OutcomeLog {
 public:
  /// Steps in a row that may be skipped before it is an error.
  static constexpr std::int64_t kMostSkipped = 32;

  OutcomeLog(Communicator& comm, bool loss_scaled) : comm_(comm), loss_scaled_(loss_scaled) {}

  std::shared_ptr<Outcome> next(std::int64_t upload_bytes);
  /// Takes in the outcomes that have arrived, and warns of skipped steps.
  void catch_up();
  /// Whether another skipped step would be one too many.
  [[nodiscard]] bool on_the_brink() const;
  [[nodiscard]] const kernels::Control& latest() const { return latest_; }
  void reset(const kernels::Control& control);

 private:
  Communicator& comm_;
  bool loss_scaled_;
  std::deque<std::shared_ptr<Outcome>> under_way_;
  std::deque<std::shared_ptr<Outcome>> spare_;
  kernels::Control latest_;
};

}  // namespace shardline
