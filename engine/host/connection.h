#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <thread>

#include "engine/host/link.h"

namespace shardline {

/// A rank's link to the hub, and the thread that reads it. Any thread may send.
class Connection {
 public:
  /// Both run on the connection's thread.
  struct Listener {
    std::function<void(const std::string& message)> receive;
    /// Called about ten times a second, also after the link has closed, with the seconds since the last.
    std::function<void(double elapsed)> tick;
  };

  /// The link counts as closed once the hub's host has not answered for `network_timeout` seconds.
  Connection(std::unique_ptr<Link> link, double network_timeout);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection() { close(); }

  void listen(Listener listener);
  /// Does nothing once the link has closed.
  void send(const std::string& message);
  /// False once the hub's end has closed and all its messages have been received.
  [[nodiscard]] bool open() const { return open_; }
  /// Waits a few seconds at most for the hub to read all that was sent, and ends the thread.
  void close();

 private:
  void run(const std::stop_token& stop, const Listener& listener);
  /// Sleeps until the socket is ready or a tick has passed, and returns whether it is ready.
  bool wait();
  void read(const Listener& listener);
  void drop_if_lost();

  double network_timeout_;
  std::mutex mutex_;
  std::unique_ptr<Link> link_;
  bool closing_ = false;
  std::atomic<bool> open_ = true;
  Descriptor wake_;
  std::jthread thread_;
};

}  // namespace shardline
