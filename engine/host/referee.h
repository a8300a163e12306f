// Decides from what the ranks report whether the job can go on, and if not, who is to blame.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace shardline {

/// What a rank reports with every message.
struct Progress {
  std::uint64_t launched = 0;  ///< Collectives on tensors, of all engines.
  std::string doing;           ///< The call that launched the last one.
  std::string call;            ///< The exchange that it waits in, if any.
  std::string error;           ///< What shardline last threw there, if it has not moved on since.
  bool stopped = false;        ///< No loop goes on from that error unless all ranks had it.
  double timeout = 0;
  double waited = 0;  ///< Seconds that a collective on tensors has kept it waiting.

  static void fields(auto& self, auto& visit) {
    visit(self.launched, self.doing, self.call, self.error, self.stopped, self.timeout, self.waited);
  }
};

class Referee {
 public:
  /// How long the others wait for a rank on which shardline threw, in case they all throw alike.
  static constexpr double kAfterError = 4;
  /// A rank that vanishes may have finished, while the others still read what it sent.
  static constexpr double kAfterDeath = 1;

  explicit Referee(int size) : ranks_(size) {}

  void report(int rank, Progress progress);
  void exited(int rank, int status);
  void died(int rank);
  [[nodiscard]] const std::string& call_of(int rank) const { return ranks_[rank].progress.call; }
  /// Ends the exchange if every rank is in it alike.
  bool complete_call();

  /// Lets `seconds` pass, and returns why the job must stop, if it must.
  std::optional<std::string> judge(double seconds);
  /// The part of the judgement that needs no word from the ranks that are still running.
  [[nodiscard]] std::optional<std::string> judge_departures() const;

 private:
  struct Rank {
    Progress progress;
    std::optional<int> exit_status;
    std::optional<double> dead_for;
    double silent_for = 0;
    double behind_for = 0;
  };

  [[nodiscard]] std::optional<std::string> judge_calls() const;
  [[nodiscard]] std::optional<std::string> judge_stalls(double seconds);
  [[nodiscard]] std::string activity(int rank) const;
  [[nodiscard]] std::string last_words(int rank) const;
  /// The rank that has got furthest, or of those the one that has waited longest.
  [[nodiscard]] int leader() const;

  std::vector<Rank> ranks_;
};

}  // namespace shardline
