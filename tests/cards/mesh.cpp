#include "tests/cards/mesh.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cstring>
#include <iostream>

#include "engine/util/environment.h"

namespace cards {
namespace {

using shardline::Descriptor;
using Header = std::array<char, 96>;

constexpr int kMillisecondsToNotice = 20;

struct Greeting {
  int rank, size, card;
  std::size_t host;
};

sockaddr_un address_of(const std::string& name, int rank) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  text("{}/{:x}-{}", std::getenv(kVariable), std::hash<std::string>()(name), rank)
      .copy(address.sun_path, sizeof address.sun_path - 1);
  return address;
}

/// The messages in one direction between this rank and a peer. Each is a header and then its bytes.
struct Direction {
  bool sends;
  std::deque<const Message*> messages{};
  std::size_t position = 0;
  Header header{};

  /// Returns false if the peer has gone.
  bool advance(int socket) {
    const Message& message = *messages.front();
    if (sends && position == 0) header = {}, message.call.copy(header.data(), header.size() - 1);
    const bool in_header = position < header.size();
    void* next =
        in_header ? static_cast<void*>(header.data() + position) : message.data + (position - header.size());
    const std::size_t rest = header.size() + (in_header ? 0 : message.bytes) - position;
    const ssize_t moved = sends ? ::send(socket, next, rest, MSG_DONTWAIT | MSG_NOSIGNAL)
                                : ::recv(socket, next, rest, MSG_DONTWAIT);
    if (moved <= 0) return moved < 0 && (errno == EAGAIN || errno == EINTR);
    position += moved;
    if (position == header.size() && message.call != header.data())
      throw std::invalid_argument(text("{} met rank {}'s {}", message.call, message.peer, header.data()));
    if (position == header.size() + message.bytes) position = 0, messages.pop_front();
    return true;
  }
};

}  // namespace

Mesh::Mesh(std::string name, int rank, int size, int card)
    : name(std::move(name)), rank(rank), size(size), card(card), sockets_(size), cards_(size, card) {
  std::promise<void> done;
  joined_ = done.get_future();
  enqueue([this] { connect(); }, std::move(done));
  thread_ = std::thread([this] { serve(); });
}

Mesh::~Mesh() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

void Mesh::enqueue(std::function<void()> work, std::promise<void> done) {
  const std::scoped_lock lock(mutex_);
  queue_.emplace_back(std::move(work), std::move(done));
  changed_.notify_one();
}

void Mesh::launch(Exchange exchange, Pending after, std::promise<void> done) {
  const auto work = [this, exchange = std::move(exchange), after = std::move(after)] {
    for (const auto& earlier : after) {
      while (earlier.wait_for(std::chrono::milliseconds(kMillisecondsToNotice)) != std::future_status::ready)
        pause();
    }
    try {
      run(exchange);
    } catch (const std::invalid_argument& mismatch) {
      mistake_ = ::strdup(text("collectives do not match: rank {}'s {}", rank, mismatch.what()).c_str());
      std::cerr << text("with-cards: {}\n", mistake());
      while (true) pause();
    }
  };
  enqueue(work, std::move(done));
}

void Mesh::serve() {
  for (std::unique_lock lock(mutex_);; lock.lock()) {
    changed_.wait(lock, [&] { return closing_ || !queue_.empty(); });
    if (queue_.empty()) return;
    auto [work, done] = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    try {
      if (!aborted_) work();
    } catch (const Aborted&) {  // NOLINT(bugprone-empty-catch): the kernel ends, with its output half written
    }
    done.set_value();
  }
}

void Mesh::pause() const {
  if (aborted_) throw Aborted();
  std::this_thread::sleep_for(std::chrono::milliseconds(2));
}

void Mesh::connect() {
  const auto open = [](int flags) {
    return Descriptor(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | flags, 0));
  };
  const sockaddr_un own = address_of(name, rank);
  const Descriptor listener = open(SOCK_NONBLOCK);
  if (::bind(listener.get(), reinterpret_cast<const sockaddr*>(&own), sizeof own) != 0 ||
      ::listen(listener.get(), size) != 0) {
    mistake_ = "two processes joined as the same rank";
    return;
  }
  const Greeting mine{rank, size, card,
                      std::hash<std::string>()(shardline::process_variable("NCCL_HOSTID").value_or(""))};
  for (int other = 0; other < size; ++other) {
    if (other == rank) continue;
    Descriptor socket = other < rank ? open(0) : Descriptor();
    const sockaddr_un theirs = address_of(name, other);
    while (other < rank &&
           ::connect(socket.get(), reinterpret_cast<const sockaddr*>(&theirs), sizeof theirs) != 0)
      pause();
    while (!socket && !(socket = Descriptor(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC))))
      pause();
    Greeting peer{};
    ::send(socket.get(), &mine, sizeof mine, MSG_NOSIGNAL);
    while (::recv(socket.get(), &peer, sizeof peer, MSG_DONTWAIT) != sizeof peer) pause();
    if (peer.card == card && peer.host == mine.host) mistake_ = "Duplicate GPU detected";
    if (peer.size != size) {
      mistake_ = "the ranks gave different sizes";
      break;
    }
    cards_[peer.rank] = peer.card;
    sockets_[peer.rank] = std::move(socket);
  }
  ::unlink(own.sun_path);
}

void Mesh::run(const Exchange& exchange) {
  std::vector<Direction> directions;  // to each peer, and from it
  for (int i = 0; i < 2 * size; ++i) directions.push_back({i % 2 == 0});
  for (const Message& send : exchange.sends) {
    directions[2 * send.peer].messages.push_back(&send);
    count_moved(card, cards_[send.peer], send.bytes);
  }
  for (const Message& receive : exchange.receives)
    directions[2 * receive.peer + 1].messages.push_back(&receive);
  for (auto &from = directions[2 * rank].messages, &to = directions[2 * rank + 1].messages;
       !from.empty() || !to.empty(); from.pop_front(), to.pop_front()) {
    if (from.empty() || to.empty() || from.front()->call != to.front()->call)
      throw std::invalid_argument("sends to itself are not its receives");
    if (to.front()->bytes > 0) std::memmove(to.front()->data, from.front()->data, to.front()->bytes);
  }
  while (std::ranges::any_of(directions, [](const Direction& each) { return !each.messages.empty(); })) {
    std::vector<pollfd> waits;
    for (int i = 0; i < 2 * size; ++i) {
      const int socket = directions[i].messages.empty() ? -1 : sockets_[i / 2].get();
      waits.push_back({socket, static_cast<short>(directions[i].sends ? POLLOUT : POLLIN), 0});
    }
    if (::poll(waits.data(), waits.size(), kMillisecondsToNotice) <= 0) pause();
    for (int i = 0; i < 2 * size; ++i) {
      if (waits[i].revents != 0 && !directions[i].advance(waits[i].fd)) pause();
    }
  }
  for (const auto& finish : exchange.then) finish();
}

}  // namespace cards
