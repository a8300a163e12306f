#include "engine/host/hub.h"

#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <ranges>

#include "engine/host/wire.h"
#include "engine/util/clock.h"

namespace shardline {
namespace {

constexpr double kTick = 0.1;
constexpr std::size_t kLongestHello = 256;

bool is_open(const std::unique_ptr<Link>& link) { return link != nullptr; }

/// Rank 0 holds a link to the store and one to the hub for every rank.
void allow_descriptors(rlim_t count) {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= count) return;
  limit.rlim_cur = std::min(count, limit.rlim_max);
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

Hub::Hub(int size, bool loopback_only, std::string token)
    : listener_(listen_on(0, loopback_only)),
      port_(port_of(listener_)),
      token_(std::move(token)),
      links_(size),
      payloads_(size),
      referee_(size),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

Hub::~Hub() = default;

void Hub::run(const std::stop_token& stop) {
  allow_descriptors(3 * links_.size() + 512);
  double judged = seconds_now();
  while (!closing_) {
    poll_once();
    const double elapsed = seconds_now() - judged;
    if (elapsed < kTick) continue;
    judged += elapsed;
    // A long gap means that the whole job was suspended, which is nobody's stall.
    if (const auto cause = referee_.judge(std::min(elapsed, 1.0))) announce(*cause);
    if (!links_.front() && stop.stop_requested()) break;
  }
  // Closing a socket with unread input would discard what is still on its way out.
  for (const double deadline = seconds_now() + 2;
       std::ranges::any_of(links_, is_open) && seconds_now() < deadline;) {
    for (const auto& link : links_) {
      if (link && !link->has_unsent()) link->finish();
    }
    poll_once();
  }
  links_.clear();
}

void Hub::poll_once() {
  std::vector<pollfd> fds{{listener_.get(), POLLIN, 0}};
  for (const auto* group : {&links_, &strangers_}) {
    for (const auto& link : *group) {
      const auto events = static_cast<short>(POLLIN | (link && link->has_unsent() ? POLLOUT : 0));
      fds.push_back({link ? link->fd() : -1, events, 0});
    }
  }
  if (::poll(fds.data(), fds.size(), static_cast<int>(1000 * kTick)) <= 0) return;
  for (std::size_t i = 1; i < fds.size(); ++i) {
    if (fds[i].revents == 0) continue;
    if (i <= links_.size()) {
      serve(static_cast<int>(i - 1));
    } else {
      greet(strangers_[i - 1 - links_.size()]);
    }
  }
  std::erase(strangers_, nullptr);
  if (fds.front().revents != 0) {
    Descriptor socket(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (socket) strangers_.push_back(std::make_unique<Link>(std::move(socket)));
  }
  if (listener_ && std::ranges::all_of(links_, is_open)) listener_ = Descriptor();
}

void Hub::greet(std::unique_ptr<Link>& stranger) {
  try {
    const bool open = stranger->fill();
    const auto hello = stranger->take(kLongestHello);
    if (!hello && open) return;
    Unpacker read(hello ? std::string_view(*hello) : "");
    if (read.next<Message>() == Message::hello && read.next<std::string>() == token_) {
      const int rank = read.next<int>();
      if (!links_.at(rank)) {
        links_[rank] = std::move(stranger);
        if (cause_) links_[rank]->send(to_wire(Message::fault, *cause_));
        serve(rank);
      }
    }
  } catch (const std::logic_error&) {  // NOLINT(bugprone-empty-catch): not one of our ranks
  }
  stranger = nullptr;
}

void Hub::serve(int rank) {
  Link& link = *links_[rank];
  link.flush();
  bool open = link.fill();
  try {
    while (const auto message = link.take()) handle(rank, *message);
  } catch (const std::logic_error&) {
    open = false;
  }
  if (open) return;
  referee_.died(rank);
  links_[rank] = nullptr;
  closing_ = closing_ || rank == 0;
}

void Hub::handle(int rank, const std::string& message) {
  if (closing_) return;
  Unpacker read(message);
  const auto kind = read.next<Message>();
  if (kind == Message::post) return broadcast(message);
  if (kind == Message::fault) return announce(read.next<std::string>());
  auto progress = read.next<Progress>();
  // A heartbeat from inside an exchange can cross the reply, and must not enter it again.
  if (kind != Message::call) progress.call = referee_.call_of(rank);
  referee_.report(rank, std::move(progress));
  if (kind == Message::heartbeat) {
    links_[rank]->send(to_wire(kind, read.next<double>(), seconds_now()));
  } else if (kind == Message::bye) {
    referee_.exited(rank, read.next<int>());
    if (rank != 0) return;
    // An earlier departure is the better cause, and nobody will be left to name it.
    if (const auto cause = referee_.judge_departures()) announce(*cause);
    broadcast(message);
    closing_ = true;
  } else if (kind == Message::call) {
    payloads_[rank] = read.next<std::string>();
    if (cause_ || !referee_.complete_call()) return;
    const bool same = std::ranges::count(payloads_, payloads_.front()) == std::ssize(payloads_);
    broadcast(to_wire(kind, same ? std::vector{payloads_.front()} : payloads_));
  }
}

void Hub::broadcast(const std::string& message) {
  // Rank 0 hears last, since its process may end as soon as it has.
  for (const auto& link : std::views::reverse(links_)) {
    if (link) link->send(message);
  }
}

void Hub::announce(const std::string& cause) {
  if (cause_) return;
  cause_ = cause;
  broadcast(to_wire(Message::fault, cause));
}

}  // namespace shardline
