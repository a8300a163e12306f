#include "engine/world/roster.h"

#include "engine/util/text.h"

namespace shardline {
namespace {

using namespace std::chrono_literals;

constexpr const char* kSessionKey = "session";
/// Takes the place of the session's token once all its ranks have been admitted.
constexpr const char* kClosed = "closed";
/// After a problem, rank 0 waits this long for more ranks, so that they hear of it too.
constexpr double kSecondsToTell = 3;

/// For arrivals in the order of their ranks.
void count_local_ranks(std::vector<Arrival>& arrivals) {
  std::map<std::string, int> seen;
  for (Arrival& arrival : arrivals) {
    Member& member = arrival.member;
    const int counted = seen[member.machine]++;
    if (member.local_rank >= 0) continue;
    member.local_rank = counted;
    member.sources += ", local rank counted";
  }
}

}  // namespace

bool Deadline::wait(const std::function<bool()>& done, double grace) const {
  for (auto pause = 1ms; !done(); pause = std::min(2 * pause, 100ms)) {
    if (seconds_now() > end_ + grace) return false;
    if (interrupt_) interrupt_();
    std::this_thread::sleep_for(pause);
  }
  return true;
}

std::string Roster::current_session() const {
  return store_.check({kSessionKey}) ? store_.get_to_str(kSessionKey) : "";
}

void Roster::read_arrivals(const std::string& session, std::vector<Arrival>& arrivals) const {
  const auto next = [&] { return text("{}/arrival/{}", session, arrivals.size()); };
  while (store_.check({next()})) arrivals.push_back(from_wire<Arrival>(store_.get_to_str(next())));
}

std::string Roster::conflict(const std::vector<Arrival>& arrivals) const {
  const int size = arrivals.front().size;
  std::vector<const Arrival*> seats(size);
  for (const Arrival& arrival : arrivals) {
    if (!arrival.problem.empty()) return arrival.problem;
    if (arrival.size != size) {
      return text("rank {} counts {} ranks, but rank 0 counts {}.", arrival.rank, arrival.size, size);
    }
    if (const Arrival* earlier = std::exchange(seats.at(arrival.rank), &arrival)) {
      return text(
          "a process on {} came to {} as rank {}, but one on {} has already joined as that rank.\nGive each "
          "process its own rank, and each job its own MASTER_PORT.",
          arrival.member.host, place_, arrival.rank, earlier->member.host);
    }
  }
  return "";
}

std::string Roster::missing(const std::vector<Arrival>& arrivals, int size) const {
  std::vector<bool> arrived(size);
  for (const Arrival& arrival : arrivals) {
    if (arrival.rank < size) arrived[arrival.rank] = true;
  }
  std::vector<int> ranks;
  for (int rank = 0; rank < size; ++rank) {
    if (!arrived[rank]) ranks.push_back(rank);
  }
  return text(
      "{} of {} did not arrive at {} within {} s.\nLook at the missing ranks' output, and check that they "
      "can reach that address.",
      ranks_text(ranks.empty() ? std::vector{0} : ranks), size, place_, deadline_.timeout());
}

Admission Roster::gather(const Arrival& own, const std::function<int(const Admission&)>& start_hub) {
  Admission admission{.session = random_token()};
  store_.set(kSessionKey, admission.session);
  std::vector<Arrival> arrivals{own};
  const bool complete = deadline_.wait([&] {
    read_arrivals(admission.session, arrivals);
    admission.problem = current_session() == admission.session
                            ? conflict(arrivals)
                            : text("another process has already joined at {} as rank 0.", place_);
    if (!admission.problem.empty()) deadline_.shorten_to(kSecondsToTell);
    return std::ssize(arrivals) >= own.size;
  });
  if (!complete && admission.problem.empty()) admission.problem = missing(arrivals, own.size);

  std::ranges::stable_sort(arrivals, {}, &Arrival::rank);
  count_local_ranks(arrivals);
  admission.first = arrivals.front().member;
  admission.one_machine = std::ranges::all_of(
      arrivals, [&](const Arrival& arrival) { return arrival.member.machine == admission.first.machine; });
  if (admission.problem.empty()) {
    admission.hub_port = start_hub(admission);
    store_.set(kSessionKey, kClosed);
  }
  for (const Arrival& arrival : std::span(arrivals).subspan(1)) {
    admission.own = arrival.member;
    store_.set("answer/" + arrival.token, to_wire(admission));
  }
  admission.own = admission.first;
  return admission;
}

Admission Roster::join(Arrival own, const std::function<void()>& on_closed) {
  own.token = random_token();
  const std::string answer = "answer/" + own.token;
  std::string signed_in;
  std::string session;
  const auto answered = [&] {
    if (store_.check({answer})) return true;
    session = current_session();
    if (session == kClosed && signed_in.empty()) on_closed();
    if (session.empty() || session == kClosed || session == signed_in) return false;
    signed_in = session;
    store_.set(text("{}/arrival/{}", session, store_.add(session + "/arrivals", 1)), to_wire(own));
    return false;
  };
  // Rank 0 may have started later than this rank, and it knows best who is missing.
  if (deadline_.wait(answered, std::min(deadline_.timeout(), 5.0))) {
    return from_wire<Admission>(store_.get_to_str(answer));
  }
  if (session == kClosed) {
    return {.problem = text("another process has already joined at {} as rank {}, or rank 0 of this job has "
                            "not started.\nGive each process its own rank, and each job its own MASTER_PORT.",
                            place_, own.rank)};
  }
  if (session.empty())
    return {.problem = text("rank 0 did not arrive at {} within {} s.", place_, deadline_.timeout())};
  std::vector<Arrival> arrivals(1);
  read_arrivals(session, arrivals);
  return {.problem = missing(arrivals, own.size)};
}

}  // namespace shardline
