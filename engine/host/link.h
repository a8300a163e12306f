// TCP connections that carry whole messages and never block.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>

#include "engine/util/descriptor.h"

namespace shardline {

/// The longest that a thread sleeps on its links, in seconds.
constexpr double kTick = 0.1;

/// Listens on `port`, or on a free one for zero. Throws std::system_error.
Descriptor listen_on(int port, bool loopback_only);
int port_of(const Descriptor& socket);

/// One attempt of at most a second for each address of `host`. On failure, sets `why`.
Descriptor try_connect(const std::string& host, int port, std::string& why);

/// The name of this host's network interface that has `address`, or nothing.
std::string interface_of(const std::string& address);

/// Lets this process open `wanted` more descriptors, as far as its hard limit allows. Returns how many it
/// can open then.
std::int64_t allow_descriptors(std::int64_t wanted);

class Link {
 public:
  static constexpr std::size_t kLargestMessage = std::size_t{1} << 30;

  /// The kernel gives up on a silent host by itself, some minutes after this.
  static constexpr double kLongestSilence = 600;

  explicit Link(Descriptor socket);
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link();

  [[nodiscard]] int fd() const { return socket_.get(); }
  [[nodiscard]] std::string local_address() const;
  [[nodiscard]] std::string peer_address() const;

  /// A message as it travels. Links share one, so a broadcast is held in memory once.
  using Frame = std::shared_ptr<const std::string>;
  static Frame frame(const std::string& message);

  /// Queues a message, and writes as much as the socket takes.
  void send(Frame frame);
  void send(const std::string& message) { send(frame(message)); }
  void flush();
  [[nodiscard]] bool has_unsent() const { return !out_.empty(); }
  /// Tells the peer that nothing follows.
  void finish();

  /// Whether the peer's host has acknowledged nothing for `seconds`. The host of a process that is only
  /// suspended goes on acknowledging.
  [[nodiscard]] bool lost_for(double seconds) const;

  /// Reads what has arrived. False once the peer is gone; earlier messages can still be taken.
  bool fill();
  /// Throws std::length_error for a message over `limit`.
  std::optional<std::string> take(std::size_t limit = kLargestMessage);

 private:
  Descriptor socket_;
  std::string in_;
  std::deque<Frame> out_;
  std::size_t sent_ = 0;  ///< Of the first frame.
};

}  // namespace shardline
