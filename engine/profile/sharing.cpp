// Rank 0 gets every rank's spans. The others get those of the first few ranks, and rank 0's comparison
// of all. So the bytes grow with the ranks, and not with their square.
#include "engine/host/team.h"
#include "engine/profile/recording.h"

namespace shardline {
namespace {

constexpr int kSharedWithAll = 8;
/// A rank may profile alone, so nobody waits long.
constexpr double kSecondsToWait = 3;

}  // namespace

void share_spans(Recording& recording, const Team& team, const std::string& key, std::vector<Span> own) {
  Mailbox& mailbox = team.watchdog().mailbox();
  const int rank = recording.rank = team.rank();
  mailbox.post(rank < kSharedWithAll ? Mailbox::kEveryone : 0, key, to_wire(own));
  const int senders = rank == 0 ? team.size() : std::min(team.size(), kSharedWithAll);
  for (const auto& spans : mailbox.collect(key, senders, kSecondsToWait)) {
    recording.ranks.push_back(spans ? from_wire<std::vector<Span>>(*spans) : std::vector<Span>());
  }
  recording.ranks.resize(team.size());
  recording.ranks[rank] = std::move(own);
  if (team.size() <= kSharedWithAll) return;

  const std::string compared = key + ", compared";
  if (rank == 0) mailbox.post(Mailbox::kEveryone, compared, to_wire(compare_ranks(recording)));
  if (const auto comparison = mailbox.collect(compared, 1, 2 * kSecondsToWait).front()) {
    recording.comparison = from_wire<Comparison>(*comparison);
  }
}

}  // namespace shardline
