#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

namespace shardline {

/// Messages between ranks that are not collective: nothing fails if a rank sends or reads none.
class Mailbox {
 public:
  static constexpr int kEveryone = -1;

  /// `send` takes a message to the hub.
  Mailbox(int rank, std::function<void(const std::string&)> send) : rank_(rank), send_(std::move(send)) {}

  /// Sends to one rank, or to all. The sender keeps a copy, which it can collect too.
  void post(int receiver, const std::string& key, const std::string& payload);
  /// What ranks 0 to `senders` - 1 posted under `key`, once all of it is here or `seconds` have passed.
  std::vector<std::optional<std::string>> collect(const std::string& key, int senders, double seconds);

  void deliver(int sender, std::string key, std::string payload);
  /// Says that nothing more can arrive.
  void close();

 private:
  struct Letter {
    std::string key;
    std::string payload;
  };

  int rank_;
  std::function<void(const std::string&)> send_;
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::map<int, std::deque<Letter>> letters_;  ///< By sender.
  bool closed_ = false;
};

}  // namespace shardline
