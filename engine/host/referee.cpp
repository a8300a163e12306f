#include "engine/host/referee.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "engine/util/text.h"

namespace shardline {
namespace {

/// Ranks make the same calls in the same order, so this orders them by how far they have got.
auto position(const Progress& progress) { return std::pair(progress.launched, !progress.call.empty()); }

constexpr std::string_view kSameCalls =
    "Every rank must make the same calls to backward(), step(), save(), load() and export(), in the same "
    "order. A signal handler must make none of them: use save_if_preempted(). To let ranks make different "
    "numbers of backward() calls in a step, pass uneven=True.";

constexpr std::string_view kSameBatches =
    "If it ran out of batches, give every rank the same number, as DistributedSampler does.";

}  // namespace

Referee::Referee(int size) : ranks_(size), teams_{std::vector<int>(size)} {
  std::iota(teams_.front().begin(), teams_.front().end(), 0);
}

int Referee::add_team(const std::vector<int>& members) {
  const auto id = std::ranges::find(teams_, members) - teams_.begin();
  if (id == std::ssize(teams_)) teams_.push_back(members);
  return static_cast<int>(id);
}

void Referee::report(int rank, Progress progress) {
  Rank& r = ranks_[rank];
  if (position(progress) != position(r.progress) || progress.error != r.progress.error) r.behind_for = 0;
  r.progress = std::move(progress);
  r.silent_for = 0;
}

void Referee::exited(int rank, int status) {
  ranks_[rank].exit_status = status;
  ranks_[rank].progress.call.clear();  // it may have left from inside one
}

void Referee::died(int rank) {
  if (!ranks_[rank].exit_status) ranks_[rank].dead_for = 0;
}

void Referee::complete_call(int team) {
  for (const int rank : members(team)) {
    ranks_[rank].progress.call.clear();
    ranks_[rank].behind_for = 0;
  }
}

std::string Referee::activity(int rank) const {
  const Progress& progress = ranks_[rank].progress;
  return progress.call.empty() ? progress.doing : progress.call;
}

std::string Referee::last_error(int rank) const {
  const std::string& error = ranks_[rank].progress.error;
  return error.empty() ? "" : "\nIts last error was: " + error;
}

std::string Referee::advice() const {
  std::set<std::string> distinct;
  for (const Rank& rank : ranks_) {
    if (!rank.progress.call.empty() && !rank.progress.advice.empty()) distinct.insert(rank.progress.advice);
  }
  std::string lines;
  for (const std::string& line : distinct) lines += "\n" + line;
  return lines;
}

int Referee::leader() const {
  const auto key = [](const Rank& r) { return std::pair(position(r.progress), r.progress.waited); };
  return static_cast<int>(std::ranges::max_element(ranks_, {}, key) - ranks_.begin());
}

std::vector<std::optional<int>> Referee::waiters() const {
  std::vector<std::optional<int>> waiter(ranks_.size());
  std::set<int> waiting_teams;
  for (int r = 0; r < size(); ++r) {
    if (call_of(r).empty() || !waiting_teams.insert(ranks_[r].progress.team).second) continue;
    for (const int member : members(ranks_[r].progress.team)) {
      if (call_of(member).empty()) waiter[member] = r;
    }
  }
  const int ahead = leader();
  for (int r = 0; r < size(); ++r) {
    if (ranks_[r].progress.launched < ranks_[ahead].progress.launched) waiter[r] = ahead;
  }
  return waiter;
}

std::optional<std::string> Referee::judge(double seconds) {
  bool dying = false;
  for (Rank& rank : ranks_) {
    rank.silent_for += seconds;
    if (rank.dead_for) *rank.dead_for += seconds;
    dying = dying || rank.dead_for;
  }
  if (auto verdict = judge_departures(); verdict || dying) return verdict;
  auto verdict = judge_calls();
  diverged_for_ = verdict ? diverged_for_ + seconds : 0;
  if (verdict && diverged_for_ < kAfterDivergence) return std::nullopt;
  if (!verdict) verdict = judge_stalls(seconds);
  if (verdict) *verdict += advice();
  return verdict;
}

std::optional<std::string> Referee::judge_departures() const {
  const int ahead = leader();
  // A rank that launched a collective may have left before it had sent its part.
  const bool stuck = ranks_[ahead].progress.waited > 2;
  const std::vector<std::optional<int>> waiter = waiters();
  for (int r = 0; r < size(); ++r) {
    const Rank& rank = ranks_[r];
    if (rank.dead_for && *rank.dead_for >= kAfterDeath) {
      return text(
          "rank {} died without a word: it was killed, crashed or lost its network.\n"
          "Look at its output, and for the out-of-memory killer on its host. SHARDLINE_NETWORK_TIMEOUT sets "
          "how long a host may be unreachable.{}",
          r, last_error(r));
    }
    if (!rank.exit_status || !(waiter[r] || (stuck && r != ahead))) continue;
    const int waiting = waiter[r].value_or(ahead);
    return text("rank {} exited with status {} while rank {} was in {}.\n{}{}{}", r, *rank.exit_status,
                waiting, activity(waiting),
                *rank.exit_status == 0 && rank.progress.error.empty() ? kSameBatches : "Look at its output.",
                last_error(r), advice());
  }
  return std::nullopt;
}

std::string Referee::departures(int reporter) const {
  std::vector<int> dead;
  std::vector<int> ended;
  for (int r = 0; r < size(); ++r) {
    const Rank& rank = ranks_[r];
    if (rank.dead_for) dead.push_back(r);
    if (r != reporter && (rank.exit_status || rank.progress.exiting)) ended.push_back(r);
  }
  if (!dead.empty()) return text("\nBefore that, {} died without a word.", ranks_text(dead));
  return ended.empty() ? "" : text("\nBefore that, {} exited.", ranks_text(ended));
}

std::optional<std::string> Referee::judge_calls() const {
  using TeamCall = std::pair<std::string, int>;
  const auto call_in = [&](int rank) { return TeamCall(call_of(rank), ranks_[rank].progress.team); };
  std::map<TeamCall, std::vector<int>> callers;
  for (int r = 0; r < size(); ++r) {
    if (!call_of(r).empty()) callers[call_in(r)].push_back(r);
  }
  const auto launched = [&](int rank) { return ranks_[rank].progress.launched; };
  for (const auto& [call, ranks] : callers) {
    const int behind = std::ranges::min(ranks, {}, launched);
    const int ahead = std::ranges::max(members(call.second), {}, launched);
    if (launched(behind) == launched(ahead)) continue;
    return text("rank {} called {} while rank {} went on to {}.\n{}{}", behind, call.first, ahead,
                ranks_[ahead].progress.doing, kSameCalls, last_error(behind));
  }
  // A call can still complete if no rank of its team is held in another call. Its ranks are then free
  // for other calls. The calls that remain wait for each other.
  const auto can_complete = [&](const TeamCall& call) {
    return std::ranges::none_of(members(call.second), [&](int rank) {
      return !call_of(rank).empty() && call_in(rank) != call && callers.contains(call_in(rank));
    });
  };
  while (std::erase_if(callers, [&](const auto& entry) { return can_complete(entry.first); }) > 0) {
  }
  if (callers.empty()) return std::nullopt;
  std::vector<std::string> parts;
  std::string errors;
  for (const auto& [call, ranks] : callers) {
    parts.push_back(ranks_text(ranks) + " called " + call.first);
    errors += last_error(ranks.front());
  }
  return text("{}.\n{}{}", joined(parts, " while "), kSameCalls, errors);
}

std::optional<std::string> Referee::judge_stalls(double seconds) {
  const int ahead = leader();
  const Progress& front = ranks_[ahead].progress;
  const std::uint64_t fewest = std::ranges::min_element(ranks_, {}, [](const Rank& rank) {
                                 return rank.progress.launched;
                               })->progress.launched;
  const std::vector<std::optional<int>> waiter = waiters();
  std::vector<int> stalled;
  for (int r = 0; r < size(); ++r) {
    Rank& rank = ranks_[r];
    if (rank.exit_status) continue;
    // A rank that has launched more than the fewest, or that is in a call, may only be waiting itself.
    const bool behind = waiter[r] && rank.progress.launched == fewest && rank.progress.call.empty();
    rank.behind_for = behind ? rank.behind_for + seconds : 0;
    if (rank.behind_for > kAfterError && rank.progress.stopped && !rank.progress.error.empty()) {
      return text("rank {} stopped on an error: {}", r, rank.progress.error);
    }
    const int waiting = waiter[r].value_or(ahead);
    if (rank.behind_for > kAfterEnd && rank.progress.exiting) {
      return text("rank {} began to exit while rank {} was in {}.\n{}{}", r, waiting, activity(waiting),
                  kSameBatches, last_error(r));
    }
    const double timeout = ranks_[waiting].progress.timeout;
    rank.overdue = rank.behind_for > std::max(timeout - 5, 0.0);
    if (rank.behind_for > timeout || rank.silent_for > timeout + 1) stalled.push_back(r);
  }
  if (front.timeout <= 0) return std::nullopt;  // no rank has reported yet
  if (!stalled.empty()) {
    const int waiting = waiter[stalled.front()].value_or(ahead);
    const std::string& location = ranks_[stalled.front()].progress.location;
    return text("{} stalled: rank {} waited in {} for more than the timeout of {} s.\n{}",
                ranks_text(stalled), waiting, activity(waiting), ranks_[waiting].progress.timeout,
                location.empty()
                    ? "Look at what it was doing, such as loading data, or raise timeout."
                    : text("Rank {} was at {}.\nIf that waits for other ranks, they must make the same "
                           "call there. If it is only slow, raise timeout.",
                           stalled.front(), location));
  }
  if (front.call.empty() && front.waited > front.timeout + 3) {
    return text(
        "a collective of {} on rank {} did not finish within the timeout of {} s, though all "
        "ranks began it.\nA device or the network between them has stalled.",
        front.doing, ahead, front.timeout);
  }
  return std::nullopt;
}

}  // namespace shardline
