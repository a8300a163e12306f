#pragma once

#include <memory>
#include <thread>

#include "engine/host/link.h"
#include "engine/host/referee.h"

namespace shardline {

/// The first value of every message between a Watchdog and the Hub.
enum class Message : std::uint8_t {
  hello,      ///< token, rank
  heartbeat,  ///< up: progress, the rank's clock; down: that clock, the hub's clock
  call,       ///< up: progress, payload; down: every rank's payload, or one if all are the same
  post,       ///< rank, key, payload
  fault,      ///< cause
  bye,        ///< progress, exit status
};

/// A thread of rank 0 that every rank is linked to. It relays exchanges, and announces the
/// referee's verdict. If rank 0 dies, the closed links say so.
class Hub {
 public:
  Hub(int size, bool loopback_only, std::string token);
  Hub(const Hub&) = delete;
  Hub& operator=(const Hub&) = delete;
  /// Returns once the hub has passed on rank 0's departure.
  ~Hub();

  [[nodiscard]] int port() const { return port_; }

 private:
  void run(const std::stop_token& stop);
  void greet(std::unique_ptr<Link>& stranger);
  void serve(int rank);
  void handle(int rank, const std::string& message);
  void broadcast(const std::string& message);
  void announce(const std::string& cause);
  /// Sleeps until a socket is ready or a tick has passed, and serves those that are ready.
  void poll_once();

  Descriptor listener_;
  int port_;
  std::string token_;
  std::vector<std::unique_ptr<Link>> strangers_;
  std::vector<std::unique_ptr<Link>> links_;
  std::vector<std::string> payloads_;
  Referee referee_;
  std::optional<std::string> cause_;
  bool closing_ = false;
  std::jthread thread_;
};

}  // namespace shardline
