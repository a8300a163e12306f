#pragma once

#include <functional>
#include <memory>

#include "engine/host/watchdog.h"
#include "engine/host/wire.h"

namespace shardline {

/// Some of the job's ranks, numbered from 0, and the collectives between their hosts. Cheap to copy.
/// Any thread may make a collective, but a process is in only one at a time.
class Team {
 public:
  /// This process alone.
  Team() : Team(std::make_shared<Watchdog>(), 0, 1) {}
  /// All ranks of the job.
  Team(std::shared_ptr<Watchdog> watchdog, int rank, int size)
      : watchdog_(std::move(watchdog)), rank_(rank), size_(size) {}

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  /// The number in the whole job of this team's `rank`, which is the one for messages.
  [[nodiscard]] int job_rank(int rank) const { return members_ ? members_->at(rank) : rank; }
  [[nodiscard]] Watchdog& watchdog() const { return *watchdog_; }

  /// The ranks that pass the same `color`, in the order that they have in this team.
  [[nodiscard]] Team split(const Call& call, int color) const;
  /// The same ranks, of which this one has the number `rank`. Rank 0 must keep its number. The result is for
  /// a Group: of the host collectives it has those in which no other number matters.
  [[nodiscard]] Team renumbered(int rank) const {
    Team same = *this;
    same.rank_ = rank;
    return same;
  }

  /// Every rank's `value`, in rank order. Its bytes grow with the square of the ranks.
  template <class T>
  [[nodiscard]] std::vector<T> all_gather(const Call& call, const T& value) const {
    return from_wire<std::vector<T>>(exchange(call, {Collective::all_gather, to_wire(element(value))}));
  }

  /// Every rank's `value` on rank 0, and nothing on the others.
  template <class T>
  [[nodiscard]] std::vector<T> gather(const Call& call, const T& value) const {
    return from_wire<std::vector<T>>(exchange(call, {Collective::gather, to_wire(element(value))}));
  }

  /// The `value` of rank `root`.
  template <class T>
  [[nodiscard]] T broadcast(const Call& call, const T& value, int root = 0) const {
    return from_wire<T>(exchange(call, {Collective::broadcast, rank_ == root ? to_wire(value) : "", root}));
  }

  [[nodiscard]] Reduced reduce(const Call& call, const Report& report) const;
  [[nodiscard]] bool any(const Call& call, bool flag) const { return reduce(call, {{flag}}).flags.front(); }
  void barrier(const Call& call) const { static_cast<void>(reduce(call, {})); }

  /// Runs `work` on every rank. If it throws anywhere, it throws everywhere: the ranks on which it
  /// did not get the same kind of error, naming the rank. The job can go on afterwards.
  void together(const Call& call, const std::function<void()>& work) const;
  /// The same in one exchange with reduce(), for the report that `make` returns. It has no note.
  Reduced reduce_together(const Call& call, const std::function<Report()>& make) const;

 private:
  template <class T>
  static const T& element(const T& value) {
    static_assert(!std::is_same_v<T, bool>, "a vector<bool> travels as bits; use any() or reduce()");
    return value;
  }

  [[nodiscard]] std::string exchange(const Call& call, Request request) const;

  std::shared_ptr<Watchdog> watchdog_;
  int rank_;
  int size_;
  int id_ = 0;                                       ///< The hub's name for the team.
  std::shared_ptr<const std::vector<int>> members_;  ///< Their ranks in the job. Null for the whole job.
};

}  // namespace shardline
