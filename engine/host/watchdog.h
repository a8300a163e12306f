#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "engine/host/clock_offset.h"
#include "engine/host/mailbox.h"
#include "engine/host/protocol.h"
#include "engine/util/clock.h"
#include "engine/util/process_mark.h"

namespace shardline {

class Connection;
class Hub;
class Link;
class Referee;

/// Reports this rank's progress to the hub, and turns the hub's verdict into RankError. Every wait for
/// another rank goes through it, so that every wait ends. A fault is final for the whole job.
class Watchdog {
 public:
  /// For a job of one rank.
  Watchdog();
  /// `link` leads to the hub, which is given on rank 0 alone.
  Watchdog(int rank, const JobSettings& settings, std::unique_ptr<Link> link, std::unique_ptr<Hub> hub);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  /// Sends this rank's part in a host collective of `team`, and waits for the result.
  std::string call_hub(const Call& call, int team, Request request);

  /// Throws Error if `call` comes from a signal handler that runs inside a wait, or from a forked child.
  void check_caller(const std::string& call) const;
  /// Whether this is a copy in a forked child, which has none of the job's threads.
  [[nodiscard]] bool inherited() const { return process_.inherited(); }

  /// Counts a collective on tensors. All ranks of the job count alike, whichever teams they run it in.
  void launching(const char* doing, double timeout);

  /// That of the last collective on tensors, or before any, the job's.
  [[nodiscard]] double timeout() const;

  /// Throws RankError if the job has failed.
  void check() const;
  [[nodiscard]] bool failed() const { return failed_; }
  /// For the calling thread's waits on a collective: reports the wait, lets the user interrupt it,
  /// and calls check().
  void poll();
  /// Reports that a collective has been under way since the previous call.
  void still_waiting();

  /// Stops the job. `cause` follows this rank's name, as in "rank 1 raised ...". A lone rank has
  /// nobody to stop, and stays usable.
  void fail(const std::string& cause);
  /// The same, but returns before the others have been told.
  void fail_without_waiting(const std::string& cause);
  /// For a transport that broke, which is often the effect of another rank's fault. Waits a few seconds
  /// for the hub to name that fault, and otherwise stops the job with `symptom`. Throws RankError.
  [[noreturn]] void blame(const std::string& symptom);
  /// Records an error that this rank threw. The verdict quotes it if the rank now falls behind or leaves.
  void note_error(const std::string& error, bool stopped);
  /// Records the line that the program is at, for the verdict on a stall.
  void note_location(const std::string& location);
  /// Records that the program has ended, before any cleaning up that may block.
  void note_exiting();
  /// Tells the hub that this process ends with `status`, and closes the link. Later calls do nothing.
  void leave(int status);

  /// Calls `tick` about ten times a second, until the result is dropped. It runs on the thread that
  /// hears the hub, so it must not block or call a device's driver.
  [[nodiscard]] std::shared_ptr<void> on_tick(std::function<void()> tick);

  /// Whether other ranks have waited for this one for almost their timeout.
  [[nodiscard]] bool overdue() const { return overdue_; }

  [[nodiscard]] Mailbox& mailbox() { return mailbox_; }
  /// Sends `payload` to all ranks, and returns what they send under the same key within `seconds`.
  std::vector<std::optional<std::string>> share(const std::string& key, const std::string& payload,
                                                double seconds);
  /// Added to this host's `seconds_now()`, gives rank 0's.
  [[nodiscard]] double clock_offset() const { return clock_offset_.seconds(); }
  /// The bytes between this rank and the hub so far. Heartbeats go by the clock, and are not counted.
  [[nodiscard]] std::int64_t traffic() const { return traffic_; }

  /// Called during waits on the user's thread. It throws to interrupt them.
  std::function<void()> interrupt;

 private:
  using Lock = std::unique_lock<std::mutex>;

  void receive(const std::string& message);
  void tick(double elapsed);
  /// Without a hub there is no verdict, so the rank judges for itself whether rank 0 is at fault.
  std::optional<std::string> judge_hub(double elapsed);
  void send(const std::string& message);
  void send_heartbeat();
  void set_cause(const std::string& cause);
  void run_interrupt();
  [[nodiscard]] Progress progress() const;
  [[noreturn]] void throw_cause() const;

  int rank_ = 0;
  int size_ = 1;
  ProcessMark process_;
  std::unique_ptr<Hub> hub_;
  Mailbox mailbox_{rank_, [this](const std::string& message) { send(message); }};
  ClockOffset clock_offset_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  Progress progress_;
  double timeout_ = 0;
  double waiting_since_ = 0;
  double waiting_until_ = 0;
  std::map<int, std::uint64_t> sequences_;  ///< The host collectives that each team has completed.
  std::optional<std::string> result_;
  std::unique_ptr<Referee> without_hub_;  ///< Takes over once rank 0 has left.
  double hub_gone_for_ = 0;
  double hub_silent_for_ = 0;
  double since_heartbeat_ = 0;
  bool heartbeat_answered_ = true;
  std::atomic<std::int64_t> traffic_ = 0;
  std::string cause_;
  std::atomic<bool> failed_ = false;
  std::atomic<bool> overdue_ = false;
  bool left_ = false;

  std::mutex ticks_mutex_;
  std::map<const void*, std::function<void()>> ticks_;
  std::unique_ptr<Connection> connection_;  ///< Null for a lone rank.
};

}  // namespace shardline
