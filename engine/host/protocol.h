// What the ranks and the hub say to each other. docs/faults.md describes the protocol.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace shardline {

/// The first value of every message. "Up" is from a rank to the hub.
enum class Message : std::uint8_t {
  hello,      ///< up: the job's token, the rank
  heartbeat,  ///< up: Progress, the rank's clock; down: that clock, the hub's clock, whether it is overdue
  call,       ///< up: Progress, Request; down: the team, the sequence number, the result
  post,       ///< the sender, the receiver, a key, a payload
  fault,      ///< the cause
  bye,        ///< Progress, the exit status
};

/// What the hub and all ranks of a job are started with.
struct JobSettings {
  int size = 1;
  std::string token{};  ///< The hub takes only connections that know it.
  double timeout = 0;   ///< Seconds that a rank may keep others waiting, until an engine sets its own.
  double network_timeout = 30;  ///< Seconds that a host may be unreachable.
  int hub_port = 0;             ///< Zero takes any that is free.
};

/// Where a rank is. The referee compares these.
struct Progress {
  std::uint64_t launched = 0;  ///< Collectives on tensors that it has begun, of all engines.
  std::string doing{};         ///< The user's call that launched the last one.
  std::string call{};          ///< The user's call whose host collective it waits in, if any.
  std::string advice{};        ///< For the user, if other ranks do not make that call.
  int team = 0;                ///< The team of that call. Team 0 is the whole job.
  std::string error{};         ///< What shardline last threw there, if it has not moved on since.
  bool stopped = false;        ///< No loop goes on from that error unless all ranks had it.
  bool exiting = false;        ///< Its program has ended, and its process is cleaning up.
  std::string location{};      ///< The line that its program is at. Filled in only while it is overdue.
  double timeout = 0;
  double waited = 0;  ///< Seconds that a collective on tensors has kept it waiting.

  static void fields(auto& self, auto& visit) {
    visit(self.launched, self.doing, self.call, self.advice, self.team, self.error, self.stopped,
          self.exiting, self.location, self.timeout, self.waited);
  }
};

/// The user's call that a host collective belongs to. All ranks of the team must be in the same one.
struct Call {
  std::string name;
  double timeout = 0;  ///< Seconds.
  /// Added to the error if only some ranks make the call.
  std::string advice{};
};

enum class Collective : std::uint8_t { all_gather, gather, broadcast, reduce, split };

/// One rank's part in a host collective.
struct Request {
  Collective kind = Collective::reduce;
  std::string payload{};
  int root = 0;                ///< Of a broadcast.
  std::uint64_t sequence = 0;  ///< How many host collectives the team has made before this one.

  static void fields(auto& self, auto& visit) { visit(self.kind, self.payload, self.root, self.sequence); }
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

  static void fields(auto& self, auto& visit) {
    Report::fields(self, visit);
    visit(self.note_from, self.dissenter);
  }
};

}  // namespace shardline
