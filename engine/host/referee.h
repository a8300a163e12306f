// Decides from what the ranks report whether the job can go on, and if not, who is to blame.
#pragma once

#include <deque>
#include <optional>

#include "engine/host/protocol.h"

namespace shardline {

class Referee {
 public:
  /// Seconds that the others wait for a rank on which shardline threw, in case they all throw alike.
  static constexpr double kAfterError = 4;
  /// Seconds that the others wait for a rank whose program has ended to send its exit status.
  static constexpr double kAfterEnd = 8;
  /// Seconds before a rank that vanished is named. It may have finished, and the others soon will.
  static constexpr double kAfterDeath = 1;
  /// Seconds before ranks in different calls are named. A rank may yet report a signal as the cause.
  static constexpr double kAfterDivergence = 0.5;

  explicit Referee(int size);

  /// Returns the id of the team of these ranks, which are in ascending order.
  int add_team(const std::vector<int>& members);
  [[nodiscard]] const std::vector<int>& members(int team) const { return teams_.at(team); }

  void report(int rank, Progress progress);
  void exited(int rank, int status);
  void died(int rank);
  [[nodiscard]] const std::string& call_of(int rank) const { return ranks_[rank].progress.call; }
  /// Records that the ranks of `team` are no longer in a call.
  void complete_call(int team);

  /// Whether `rank` will soon be called stalled, so that it should say where its program is.
  [[nodiscard]] bool overdue(int rank) const { return ranks_[rank].overdue; }

  /// Lets `seconds` pass, and returns why the job must stop, if it must.
  std::optional<std::string> judge(double seconds);
  /// The part of the judgement that needs no word from the ranks that are still running.
  [[nodiscard]] std::optional<std::string> judge_departures() const;
  /// A line on the ranks but `reporter` that are gone, or nothing. A rank that fails in a collective of
  /// torch.distributed cannot tell which peer has left it.
  [[nodiscard]] std::string departures(int reporter) const;

 private:
  struct Rank {
    Progress progress;
    std::optional<int> exit_status;
    std::optional<double> dead_for;
    double silent_for = 0;
    double behind_for = 0;
    bool overdue = false;
  };

  [[nodiscard]] int size() const { return static_cast<int>(ranks_.size()); }
  [[nodiscard]] std::optional<std::string> judge_calls() const;
  [[nodiscard]] std::optional<std::string> judge_stalls(double seconds);
  /// The rank that has got furthest, or of those the one that has waited longest.
  [[nodiscard]] int leader() const;
  /// For each rank, a rank that cannot go on without it, if there is one.
  [[nodiscard]] std::vector<std::optional<int>> waiters() const;

  // Parts of a verdict.
  [[nodiscard]] std::string activity(int rank) const;
  [[nodiscard]] std::string last_error(int rank) const;
  /// The advice of each call that a rank waits in.
  [[nodiscard]] std::string advice() const;

  std::vector<Rank> ranks_;
  double diverged_for_ = 0;
  std::deque<std::vector<int>> teams_;  ///< A deque, so that adding a team moves no other.
};

}  // namespace shardline
