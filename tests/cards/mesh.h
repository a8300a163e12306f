// The ranks of a stand-in NCCL communicator, joined by sockets, and the thread that runs their collectives.
#pragma once

#include <condition_variable>
#include <deque>
#include <thread>

#include "engine/util/descriptor.h"
#include "tests/cards/driver.h"

namespace cards {

/// Bytes for a peer, or room for bytes from it.
struct Message {
  int peer;
  std::string call;  ///< With the arguments on which both sides must agree.
  std::byte* data;
  std::size_t bytes;
};

/// What one launch does.
struct Exchange {
  std::vector<Message> sends;
  std::vector<Message> receives;
  std::vector<std::function<void()>> then;
};

class Mesh {
 public:
  /// Joins the other ranks that give the same `name`, on the thread. See joined().
  Mesh(std::string name, int rank, int size, int card);
  Mesh(const Mesh&) = delete;
  Mesh& operator=(const Mesh&) = delete;
  ~Mesh();

  /// Runs after what was launched before, and after `after`. As on cards, it waits for a peer that has gone
  /// until abort() is called, and so does a launch that does not match the peer's.
  void launch(Exchange exchange, Pending after, std::promise<void> done);
  void abort() { aborted_ = true; }
  [[nodiscard]] bool aborted() const { return aborted_; }

  [[nodiscard]] const std::shared_future<void>& joined() const { return joined_; }
  /// Null unless the ranks have made a mistake.
  [[nodiscard]] const char* mistake() const { return mistake_; }

  const std::string name;
  const int rank;
  const int size;
  const int card;

 private:
  struct Aborted : std::exception {};

  void enqueue(std::function<void()> work, std::promise<void> done);
  void serve();
  void connect();
  void run(const Exchange& exchange);
  /// Waits a moment, and throws Aborted after abort().
  void pause() const;

  std::vector<shardline::Descriptor> sockets_;
  std::vector<int> cards_;
  std::atomic<bool> aborted_ = false;
  std::atomic<const char*> mistake_ = nullptr;
  std::shared_future<void> joined_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::pair<std::function<void()>, std::promise<void>>> queue_;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace cards
