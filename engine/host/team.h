#pragma once

#include <functional>
#include <memory>

#include "engine/host/watchdog.h"

namespace shardline {

/// The user's call that a host collective belongs to. All ranks of the team must be in the same one.
struct Call {
  std::string name;
  double timeout = 0;  ///< Seconds.
  /// Added to the error if only some ranks make the call.
  std::string advice{};
};

/// One rank's part in Team::reduce().
struct Report {
  std::vector<bool> flags{};   ///< Combined by "or". A shorter list counts as padded with false.
  std::vector<double> sums{};  ///< Added, in the same order on every run.
  std::uint64_t digest = 0;    ///< Compared with the first rank's.
  std::string note{};          ///< The lowest rank's that is not empty is kept.

  static void fields(auto& self, auto& visit) { visit(self.flags, self.sums, self.digest, self.note); }
};

/// The reports of all ranks, folded into one.
struct Reduced : Report {
  int note_from = -1;  ///< The rank whose note was kept, if any.
  int dissenter = -1;  ///< The lowest rank whose digest differs from the first rank's, if any.
};

/// Some of the job's ranks, numbered from 0, and the collectives between their hosts. Cheap to copy.
class Team {
 public:
  /// This process alone.
  Team() : Team(std::make_shared<Watchdog>(), 0, 1) {}
  /// All ranks of the job.
  Team(std::shared_ptr<Watchdog> watchdog, int rank, int size)
      : watchdog_(std::move(watchdog)), rank_(rank), size_(size) {}

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] Watchdog& watchdog() const { return *watchdog_; }

  /// Every rank's `value`, in rank order. Its bytes grow with the square of the ranks.
  template <class T>
  [[nodiscard]] std::vector<T> all_gather(const Call& call, const T& value) const {
    return watchdog_->exchange(call.name, value, call.timeout);
  }

  /// Every rank's `value` on rank 0, and nothing on the others.
  template <class T>
  [[nodiscard]] std::vector<T> gather(const Call& call, const T& value) const {
    std::vector<T> values = all_gather(call, value);
    return rank_ == 0 ? values : std::vector<T>();
  }

  /// The `value` of rank `root`.
  template <class T>
  [[nodiscard]] T broadcast(const Call& call, const T& value, int root = 0) const {
    return all_gather(call, rank_ == root ? value : T()).at(root);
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
  std::shared_ptr<Watchdog> watchdog_;
  int rank_;
  int size_;
};

}  // namespace shardline
