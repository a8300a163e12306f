#include "engine/host/hub.h"

#include <pthread.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <ranges>
#include <span>

#include "engine/host/mailbox.h"
#include "engine/host/wire.h"
#include "engine/util/clock.h"
#include "engine/util/text.h"

namespace shardline {
namespace {

constexpr std::size_t kLongestHello = 256;

void watch(const Descriptor& epoll, int operation, int fd, std::uint32_t events = EPOLLIN) {
  epoll_event event{.events = events, .data = {.fd = fd}};
  ::epoll_ctl(epoll.get(), operation, fd, &event);
}

}  // namespace

Hub::Hub(JobSettings settings, bool loopback_only)
    : settings_(std::move(settings)),
      listener_(listen_on(settings_.hub_port, loopback_only)),
      epoll_(::epoll_create1(EPOLL_CLOEXEC)),
      port_(port_of(listener_)),
      ranks_(settings_.size),
      referee_(settings_.size),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

Hub::~Hub() = default;

void Hub::run(const std::stop_token& stop) {
  ::pthread_setname_np(::pthread_self(), "shardline-hub");
  watch(epoll_, EPOLL_CTL_ADD, listener_.get());
  double judged = seconds_now();
  while (!closing_) {
    poll_once();
    const double elapsed = seconds_now() - judged;
    if (elapsed < kTick) continue;
    judged += elapsed;
    drop_lost();
    // A long gap means that the whole job was suspended, which is nobody's stall.
    if (const auto cause = referee_.judge(std::min(elapsed, 1.0))) announce(*cause);
    if (ranks_.front() == nullptr && stop.stop_requested()) break;
  }
  // Closing a socket with unread input would discard what is still on its way out.
  for (const double deadline = seconds_now() + 2; !peers_.empty() && seconds_now() < deadline;) {
    for (auto& [fd, peer] : peers_) {
      if (!peer.link->has_unsent()) peer.link->finish();
    }
    poll_once();
  }
  peers_.clear();
}

void Hub::poll_once() {
  std::array<epoll_event, 256> events;  // NOLINT(*-member-init): epoll_wait fills what is read
  const int ready = ::epoll_wait(epoll_.get(), events.data(), events.size(), static_cast<int>(1000 * kTick));
  for (const epoll_event& event : std::span(events.data(), std::max(ready, 0))) {
    const int fd = event.data.fd;
    if (fd == listener_.get()) {
      accept();
    } else if (const auto peer = peers_.find(fd); peer != peers_.end()) {
      serve(peer->second);
    }
  }
}

void Hub::accept() {
  while (Descriptor socket{::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK)}) {
    const int fd = socket.get();
    peers_[fd].link = std::make_unique<Link>(std::move(socket));
    watch(epoll_, EPOLL_CTL_ADD, fd);
  }
  if (errno != EMFILE && errno != ENFILE) return;
  stop_listening();
  announce(
      "rank 0 cannot open a connection for every rank: too many open files.\nRaise ulimit -n on its host.");
}

void Hub::stop_listening() {
  watch(epoll_, EPOLL_CTL_DEL, listener_.get());
  listener_ = Descriptor();
}

void Hub::serve(Peer& peer) {
  peer.link->flush();
  watch_for_room(peer);
  bool open = peer.link->fill();
  try {
    while (const auto message = peer.link->take(peer.rank < 0 ? kLongestHello : Link::kLargestMessage)) {
      peer.rank < 0 ? greet(peer, *message) : handle(peer.rank, *message);
    }
  } catch (const std::logic_error&) {
    open = false;  // a message that is malformed, or a connection that is not from one of our ranks
  }
  if (!open) drop(peer);
}

void Hub::greet(Peer& peer, const std::string& hello) {
  Unpacker read(hello);
  const bool ours = read.next<Message>() == Message::hello && read.next<std::string>() == settings_.token;
  const int rank = read.next<int>();
  if (!ours || ranks_.at(rank) != nullptr) throw std::invalid_argument("not a rank of this job");
  peer.rank = rank;
  ranks_[rank] = &peer;
  if (cause_) send(rank, Link::frame(to_wire(Message::fault, *cause_)));
  if (++greeted_ == settings_.size) stop_listening();
}

void Hub::drop(Peer& peer) {
  if (peer.rank >= 0) {
    referee_.died(peer.rank);
    ranks_[peer.rank] = nullptr;
    closing_ = closing_ || peer.rank == 0;
  }
  const int fd = peer.link->fd();
  watch(epoll_, EPOLL_CTL_DEL, fd);
  peers_.erase(fd);
}

void Hub::drop_lost() {
  for (Peer* peer : ranks_) {
    if (peer != nullptr && peer->link->lost_for(settings_.network_timeout)) drop(*peer);
  }
}

void Hub::handle(int rank, const std::string& message) {
  if (closing_) return;
  Unpacker read(message);
  const auto kind = read.next<Message>();
  if (kind == Message::fault) return announce(read.next<std::string>() + referee_.departures(rank));
  if (kind == Message::post) {
    read.next<int>();
    const int receiver = read.next<int>();
    return receiver == Mailbox::kEveryone ? broadcast(message, rank) : send(receiver, Link::frame(message));
  }
  auto progress = read.next<Progress>();
  if (kind == Message::call) {
    const CallKey key{progress.team, progress.call, progress.launched};
    referee_.report(rank, std::move(progress));
    return add_to_call(rank, key, read.next<Request>());
  }
  // A heartbeat sent from inside a call can arrive after the hub has completed that call. So only the
  // hub's own record says whether the rank is in one.
  progress.call = referee_.call_of(rank);
  referee_.report(rank, std::move(progress));
  if (kind == Message::heartbeat) {
    send(rank, Link::frame(to_wire(kind, read.next<double>(), seconds_now(), referee_.overdue(rank))));
  } else if (kind == Message::bye) {
    referee_.exited(rank, read.next<int>());
    if (rank != 0) return;
    // The hub ends with rank 0. If a rank left before, this is the last chance to name it.
    if (const auto cause = referee_.judge_departures()) announce(*cause);
    broadcast(message);
    closing_ = true;
  }
}

void Hub::add_to_call(int rank, const CallKey& key, Request request) {
  if (cause_) return;
  const auto& [team, call, launched] = key;
  const std::vector<int>& members = referee_.members(team);
  Exchange& exchange = exchanges_.try_emplace(key, std::ssize(members), request).first->second;
  if (!exchange.matches(request)) {
    return announce(text("rank {} is at another point of {} than the ranks before it.", rank, call));
  }
  exchange.add(static_cast<int>(std::ranges::lower_bound(members, rank) - members.begin()),
               std::move(request.payload));
  if (!exchange.complete()) return;
  referee_.complete_call(team);
  for (auto& [ranks, bytes] : exchange.results()) {
    for (int& each : ranks) each = members[each];
    if (request.kind == Collective::split) bytes = to_wire(referee_.add_team(ranks), ranks);
    const Link::Frame frame = Link::frame(to_wire(Message::call, team, request.sequence, bytes));
    for (const int each : std::views::reverse(ranks)) send(each, frame);
  }
  exchanges_.erase(key);
}

void Hub::send(int rank, const Link::Frame& frame) {
  Peer* peer = ranks_.at(rank);
  if (peer == nullptr) return;
  peer->link->send(frame);
  watch_for_room(*peer);
}

void Hub::watch_for_room(Peer& peer) {
  if (peer.writing == peer.link->has_unsent()) return;
  peer.writing = !peer.writing;
  watch(epoll_, EPOLL_CTL_MOD, peer.link->fd(), peer.writing ? EPOLLIN | EPOLLOUT : EPOLLIN);
}

void Hub::broadcast(const std::string& message, int except) {
  const Link::Frame frame = Link::frame(message);
  // Rank 0 hears last, since its process may end as soon as it has.
  for (int rank = static_cast<int>(ranks_.size()) - 1; rank >= 0; --rank) {
    if (rank != except) send(rank, frame);
  }
}

void Hub::announce(const std::string& cause) {
  if (cause_) return;
  cause_ = cause;
  broadcast(to_wire(Message::fault, cause));
}

}  // namespace shardline
