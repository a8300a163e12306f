// How the ranks find each other in a key-value store.
//
// The store may outlive a job: torchrun's serves every restart, and every program that it runs. So no
// key may be taken for fresh because of its name. Rank 0 announces a session under a new random token.
// Each other rank signs in to whichever session it sees, with a token of its own, and waits for an answer
// under that token. Only a rank 0 that is running can have written that answer.
#pragma once

#include "engine/world/job.h"
#include "engine/world/launcher.h"

namespace shardline {

/// What a rank tells rank 0.
struct Arrival {
  int rank = 0;
  int size = 0;
  Member member{};
  std::string problem{};  ///< Why this rank cannot take part, if it cannot.
  std::string token{};

  static void fields(auto& self, auto& visit) {
    visit(self.rank, self.size, self.member, self.problem, self.token);
  }
};

/// What rank 0 answers, once all have arrived or it has given up.
struct Admission {
  std::string problem{};
  std::string session{};  ///< A prefix for the job's keys, and the hub's password.
  int hub_port = 0;
  bool one_machine = true;
  Member first{};  ///< Rank 0.
  Member own{};    ///< The receiver, now with a local rank.

  static void fields(auto& self, auto& visit) {
    visit(self.problem, self.session, self.hub_port, self.one_machine, self.first, self.own);
  }
};

/// The time that the ranks have to meet.
class Deadline {
 public:
  Deadline(double timeout, std::function<void()> interrupt)
      : timeout_(timeout), end_(seconds_now() + timeout), interrupt_(std::move(interrupt)) {}

  /// Tries `done` until it is true, or until `grace` seconds after the deadline.
  bool wait(const std::function<bool()>& done, double grace = 0) const;
  void shorten_to(double seconds) { end_ = std::min(end_, seconds_now() + seconds); }
  [[nodiscard]] double timeout() const { return timeout_; }

 private:
  double timeout_;
  double end_;
  std::function<void()> interrupt_;
};

class Roster {
 public:
  /// `place` names the store in messages.
  Roster(c10d::Store& store, std::string place, Deadline& deadline)
      : store_(store), place_(std::move(place)), deadline_(deadline) {}

  /// On rank 0: waits for the others, and answers each. If all is well, it first calls `start_hub`,
  /// which returns the hub's port.
  Admission gather(const Arrival& own, const std::function<int(const Admission&)>& start_hub);

  /// On the other ranks. `on_closed` is called whenever the store's last session is found complete.
  Admission join(Arrival own, const std::function<void()>& on_closed);

 private:
  [[nodiscard]] std::string current_session() const;
  /// Appends those that have signed in since the last call to `arrivals`, which begins with rank 0.
  void read_arrivals(const std::string& session, std::vector<Arrival>& arrivals) const;
  [[nodiscard]] std::string conflict(const std::vector<Arrival>& arrivals) const;
  [[nodiscard]] std::string missing(const std::vector<Arrival>& arrivals, int size) const;

  c10d::Store& store_;
  std::string place_;
  Deadline& deadline_;
};

}  // namespace shardline
