#include "engine/host/mailbox.h"

#include <algorithm>

#include "engine/host/protocol.h"
#include "engine/host/wire.h"

namespace shardline {
namespace {

/// A rank that never collects must not fill its memory, so older letters are dropped.
constexpr std::size_t kKeptForEachSender = 2;

}  // namespace

void Mailbox::post(int receiver, const std::string& key, const std::string& payload) {
  deliver(rank_, key, payload);
  if (receiver != rank_) send_(to_wire(Message::post, rank_, receiver, key, payload));
}

void Mailbox::deliver(int sender, std::string key, std::string payload) {
  const std::scoped_lock lock(mutex_);
  std::deque<Letter>& letters = letters_[sender];
  std::erase_if(letters, [&](const Letter& letter) { return letter.key == key; });
  if (letters.size() == kKeptForEachSender) letters.pop_front();
  letters.push_back({std::move(key), std::move(payload)});
  arrived_.notify_all();
}

std::vector<std::optional<std::string>> Mailbox::collect(const std::string& key, int senders,
                                                         double seconds) {
  std::vector<std::optional<std::string>> payloads(senders);
  const auto take = [&](int sender) {
    std::deque<Letter>& letters = letters_[sender];
    const auto letter = std::ranges::find(letters, key, &Letter::key);
    if (letter == letters.end()) return false;
    payloads[sender] = std::move(letter->payload);
    letters.erase(letter);
    return true;
  };
  std::unique_lock lock(mutex_);
  int next = 0;
  arrived_.wait_for(lock, std::chrono::duration<double>(seconds), [&] {
    while (next < senders && take(next)) ++next;
    return next == senders || closed_;
  });
  for (; next < senders; ++next) take(next);
  return payloads;
}

void Mailbox::close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  arrived_.notify_all();
}

}  // namespace shardline
