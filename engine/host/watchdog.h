#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>

#include "engine/host/hub.h"
#include "engine/host/wire.h"
#include "engine/util/clock.h"

namespace shardline {

/// A rank's line to the other hosts. It carries small exchanges, reports the rank's progress to the
/// hub, and turns the hub's verdict into RankError. A fault is final for the whole job.
class Watchdog {
 public:
  /// For a job of one rank.
  Watchdog() = default;
  /// `hub` is given on rank 0 alone.
  Watchdog(int rank, int size, double timeout, Descriptor socket, const std::string& token,
           std::unique_ptr<Hub> hub);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  /// Every rank's `value`, in rank order. `call` is the user's call, which all must be in.
  template <class T>
  std::vector<T> exchange(std::string_view call, const T& value, double timeout) {
    std::vector<T> values;
    for (const std::string& bytes : exchange_bytes(call, to_wire(value), timeout)) {
      values.push_back(from_wire<T>(bytes));
    }
    values.resize(size_, T(values.front()));
    return values;
  }

  /// Counts a collective on tensors. `doing` must be a literal.
  void launching(const char* doing, double timeout);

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
  /// The same, for a tick, whose thread cannot wait for itself to hear the hub.
  void fail_without_waiting(const std::string& cause);
  /// For a transport that broke: waits for the real cause, and throws it.
  [[noreturn]] void blame(const std::string& symptom);
  /// Tells the others why, should this rank now fall behind or leave.
  void note_error(const std::string& error, bool stopped);
  /// Says goodbye, once.
  void leave(int status);

  /// Sends `payload` to all ranks, and returns what they send under the same key within `seconds`.
  /// Not collective.
  std::vector<std::optional<std::string>> share(const std::string& key, const std::string& payload,
                                                double seconds);
  /// Added to this host's `seconds_now()`, gives rank 0's.
  [[nodiscard]] double clock_offset() const;

  /// Calls `tick` on the watchdog's thread about ten times a second, until the result is dropped.
  [[nodiscard]] std::shared_ptr<void> on_tick(std::function<void()> tick);

  /// This rank's address on the way to rank 0, and rank 0's as seen from here.
  [[nodiscard]] const std::pair<std::string, std::string>& addresses() const { return addresses_; }

  /// Called during waits on the user's thread. It throws to interrupt them.
  std::function<void()> interrupt;

 private:
  using Lock = std::unique_lock<std::mutex>;

  std::vector<std::string> exchange_bytes(std::string_view call, const std::string& payload, double timeout);
  void run();
  void receive(const std::string& message);
  void tick(double elapsed);
  void send(const std::string& message);
  void set_cause(const std::string& cause);
  void run_interrupt();
  [[nodiscard]] Progress progress() const;
  [[noreturn]] void throw_cause() const;

  int rank_ = 0;
  int size_ = 1;
  std::unique_ptr<Hub> hub_;
  std::pair<std::string, std::string> addresses_;
  Descriptor wake_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::unique_ptr<Link> link_;
  Progress progress_;
  double waiting_since_ = 0;
  double waiting_until_ = 0;
  std::optional<std::vector<std::string>> reply_;
  std::map<int, std::pair<std::string, std::string>> posts_;
  std::optional<Referee> without_hub_;  ///< Takes over once rank 0 has gone.
  double hub_gone_for_ = 0;
  double hub_silent_for_ = 0;
  double since_heartbeat_ = 0;
  double best_round_trip_ = 1e9;
  double clock_offset_ = 0;
  std::string cause_;
  std::atomic<bool> failed_ = false;
  bool left_ = false;

  std::mutex ticks_mutex_;
  std::map<const void*, std::function<void()>> ticks_;
  std::jthread thread_;
};

}  // namespace shardline
