#pragma once

#include <map>
#include <memory>
#include <thread>

#include "engine/host/exchange.h"
#include "engine/host/link.h"
#include "engine/host/referee.h"

namespace shardline {

/// A thread of rank 0 that every rank is linked to. It completes the host collectives, and announces
/// the referee's verdict. If rank 0 dies, the closed links say so.
class Hub {
 public:
  Hub(JobSettings settings, bool loopback_only);
  Hub(const Hub&) = delete;
  Hub& operator=(const Hub&) = delete;
  /// Returns once the hub has passed on rank 0's departure.
  ~Hub();

  [[nodiscard]] int port() const { return port_; }

 private:
  struct Peer {
    std::unique_ptr<Link> link;
    int rank = -1;         ///< Until it has said hello with the job's token.
    bool writing = false;  ///< Whether the hub waits for room in its socket.
  };
  /// Requests belong together if they agree in the team, the user's call and the collectives launched.
  using CallKey = std::tuple<int, std::string, std::uint64_t>;

  void run(const std::stop_token& stop);
  /// Sleeps until a socket is ready or a tick has passed, and serves those that are ready.
  void poll_once();
  void accept();
  void serve(Peer& peer);
  void greet(Peer& peer, const std::string& hello);
  void drop(Peer& peer);
  void drop_lost();
  void stop_listening();
  void handle(int rank, const std::string& message);
  void add_to_call(int rank, const CallKey& key, Request request);

  void send(int rank, const Link::Frame& frame);
  void watch_for_room(Peer& peer);
  void broadcast(const std::string& message, int except = -1);
  void announce(const std::string& cause);

  JobSettings settings_;
  Descriptor listener_;
  Descriptor epoll_;
  int port_;
  std::map<int, Peer> peers_;  ///< By descriptor.
  std::vector<Peer*> ranks_;   ///< Null before a rank has come and after it has gone.
  int greeted_ = 0;
  std::map<CallKey, Exchange> exchanges_;
  Referee referee_;
  std::optional<std::string> cause_;
  bool closing_ = false;
  std::jthread thread_;
};

}  // namespace shardline
