#include "engine/host/referee.h"

#include <algorithm>
#include <map>

#include "engine/util/text.h"

namespace shardline {
namespace {

auto position(const Progress& progress) { return std::pair(progress.launched, !progress.call.empty()); }

constexpr std::string_view kSameCalls =
    "Every rank must make the same calls to backward(), step(), save(), load() and export(), in the same "
    "order.";

}  // namespace

void Referee::report(int rank, Progress progress) {
  Rank& r = ranks_[rank];
  if (position(progress) != position(r.progress) || progress.error != r.progress.error) r.behind_for = 0;
  r.progress = std::move(progress);
  r.silent_for = 0;
}

void Referee::exited(int rank, int status) { ranks_[rank].exit_status = status; }

void Referee::died(int rank) {
  if (!ranks_[rank].exit_status) ranks_[rank].dead_for = 0;
}

bool Referee::complete_call() {
  const Progress& first = ranks_.front().progress;
  const bool alike = !first.call.empty() && std::ranges::all_of(ranks_, [&](const Rank& rank) {
    return rank.progress.call == first.call && rank.progress.launched == first.launched;
  });
  if (!alike) return false;
  for (Rank& rank : ranks_) {
    rank.progress.call.clear();
    rank.behind_for = 0;
  }
  return true;
}

std::string Referee::activity(int rank) const {
  const Progress& progress = ranks_[rank].progress;
  return progress.call.empty() ? progress.doing : progress.call;
}

std::string Referee::last_words(int rank) const {
  const std::string& error = ranks_[rank].progress.error;
  return error.empty() ? "" : "\nIts last error was: " + error;
}

int Referee::leader() const {
  const auto key = [](const Rank& r) { return std::pair(position(r.progress), r.progress.waited); };
  return static_cast<int>(std::ranges::max_element(ranks_, {}, key) - ranks_.begin());
}

std::optional<std::string> Referee::judge(double seconds) {
  bool dying = false;
  for (Rank& rank : ranks_) {
    rank.silent_for += seconds;
    if (rank.dead_for) *rank.dead_for += seconds;
    dying = dying || rank.dead_for;
  }
  if (auto verdict = judge_departures(); verdict || dying) return verdict;
  if (auto verdict = judge_calls()) return verdict;
  return judge_stalls(seconds);
}

std::optional<std::string> Referee::judge_departures() const {
  const int ahead = leader();
  const Progress& front = ranks_[ahead].progress;
  for (int r = 0; r < static_cast<int>(ranks_.size()); ++r) {
    const Rank& rank = ranks_[r];
    if (rank.dead_for && *rank.dead_for >= kAfterDeath) {
      return text(
          "rank {} died without a word: it was killed, crashed or lost its network.\n"
          "Look at its output, and for the out-of-memory killer on its host.{}",
          r, last_words(r));
    }
    const bool needed = position(front) > position(rank.progress) || front.waited > 2;
    if (!rank.exit_status || !needed || r == ahead) continue;
    return text("rank {} exited with status {} while rank {} was in {}.\n{}{}", r, *rank.exit_status, ahead,
                activity(ahead),
                *rank.exit_status == 0 && rank.progress.error.empty()
                    ? "If it ran out of batches, give every rank the same number, as DistributedSampler does."
                    : "Look at its output.",
                last_words(r));
  }
  return std::nullopt;
}

std::optional<std::string> Referee::judge_calls() const {
  std::map<std::string, std::vector<int>> callers;
  const int ahead = leader();
  for (int r = 0; r < static_cast<int>(ranks_.size()); ++r) {
    const Progress& progress = ranks_[r].progress;
    if (progress.call.empty()) continue;
    callers[progress.call].push_back(r);
    if (progress.launched < ranks_[ahead].progress.launched) {
      return text("rank {} called {} while rank {} went on to {}.\n{}{}", r, progress.call, ahead,
                  ranks_[ahead].progress.doing, kSameCalls, last_words(r));
    }
  }
  if (callers.size() < 2) return std::nullopt;
  std::vector<std::string> parts;
  std::string errors;
  for (const auto& [call, ranks] : callers) {
    parts.push_back(ranks_text(ranks) + " called " + call);
    errors += last_words(ranks.front());
  }
  return text("{}.\n{}{}", joined(parts, " while "), kSameCalls, errors);
}

std::optional<std::string> Referee::judge_stalls(double seconds) {
  const int ahead = leader();
  const Progress& front = ranks_[ahead].progress;
  const auto rear = position(std::ranges::min_element(ranks_, {}, [](const Rank& rank) {
                               return position(rank.progress);
                             })->progress);
  std::vector<int> stalled;
  for (int r = 0; r < static_cast<int>(ranks_.size()); ++r) {
    Rank& rank = ranks_[r];
    if (rank.exit_status) continue;
    // Ranks between the two may only be waiting for the rearmost.
    const bool behind = position(rank.progress) == rear && rear < position(front);
    rank.behind_for = behind ? rank.behind_for + seconds : 0;
    if (rank.behind_for > kAfterError && rank.progress.stopped && !rank.progress.error.empty()) {
      return text("rank {} stopped on an error: {}", r, rank.progress.error);
    }
    if (rank.behind_for > front.timeout || rank.silent_for > front.timeout + 1) stalled.push_back(r);
  }
  if (front.timeout <= 0) return std::nullopt;  // no rank has reported yet
  if (!stalled.empty()) {
    return text(
        "{} stalled: rank {} waited in {} for more than the timeout of {} s.\n"
        "Look at what it was doing, such as loading data, or raise timeout.",
        ranks_text(stalled), ahead, activity(ahead), front.timeout);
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
