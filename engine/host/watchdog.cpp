#include "engine/host/watchdog.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>

#include "engine/util/clock.h"
#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {

using namespace std::chrono_literals;

Watchdog::Watchdog(int rank, int size, double timeout, Descriptor socket, const std::string& token,
                   std::unique_ptr<Hub> hub)
    : rank_(rank),
      size_(size),
      hub_(std::move(hub)),
      wake_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      link_(std::make_unique<Link>(std::move(socket))) {
  addresses_ = {link_->local_address(), link_->peer_address()};
  progress_.doing = "start-up";
  progress_.timeout = timeout;
  link_->send(to_wire(Message::hello, token, rank));
  link_->send(to_wire(Message::heartbeat, progress_, seconds_now()));
  thread_ = std::jthread([this] { run(); });
}

Watchdog::~Watchdog() { leave(0); }

Progress Watchdog::progress() const {
  Progress now = progress_;
  now.waited = seconds_now() - waiting_until_ < 0.5 ? waiting_until_ - waiting_since_ : 0;
  return now;
}

void Watchdog::send(const std::string& message) {
  if (!link_) return;
  link_->send(message);
  if (link_->has_unsent()) ::eventfd_write(wake_.get(), 1);
}

std::vector<std::string> Watchdog::exchange_bytes(std::string_view call, const std::string& payload,
                                                  double timeout) {
  check();
  if (size_ == 1) return {payload};
  Lock lock(mutex_);
  progress_.call = call;
  progress_.timeout = timeout;
  waiting_until_ = 0;
  send(to_wire(Message::call, progress(), payload));
  while (!changed_.wait_for(lock, 50ms, [&] { return reply_ || failed_; })) {
    lock.unlock();
    run_interrupt();
    lock.lock();
  }
  if (!reply_) throw_cause();
  return *std::exchange(reply_, std::nullopt);
}

void Watchdog::launching(const char* doing, double timeout) {
  check();
  const Lock lock(mutex_);
  ++progress_.launched;
  progress_.doing = doing;
  progress_.timeout = timeout;
  progress_.error.clear();
  waiting_until_ = 0;
}

void Watchdog::throw_cause() const { throw RankError(text("RankError on rank {}: {}", rank_, cause_)); }

void Watchdog::check() const {
  if (failed_) throw_cause();  // the cause never changes once it is set
}

void Watchdog::run_interrupt() {
  try {
    // A lone rank's waits are short, and an interrupt after them leaves its step whole.
    if (interrupt && size_ > 1) interrupt();
  } catch (...) {
    fail("was interrupted.");
    throw;
  }
}

void Watchdog::still_waiting() {
  const Lock lock(mutex_);
  const double now = seconds_now();
  if (now - waiting_until_ > 0.5) waiting_since_ = now;
  waiting_until_ = now;
}

void Watchdog::poll() {
  still_waiting();
  run_interrupt();
  check();
}

void Watchdog::set_cause(const std::string& cause) {
  if (failed_) return;
  cause_ = cause;
  failed_ = true;
  changed_.notify_all();
}

void Watchdog::fail(const std::string& cause) {
  const std::string named = text("rank {} {}", rank_, cause);
  Lock lock(mutex_);
  if (failed_ || size_ == 1) return;
  send(to_wire(Message::fault, named));
  // The hub's echo shows that the others have been told, so this process may now end.
  changed_.wait_for(lock, 2s, [&] { return failed_ || !link_; });
  set_cause(named);
}

void Watchdog::fail_without_waiting(const std::string& cause) {
  const std::string named = text("rank {} {}", rank_, cause);
  const Lock lock(mutex_);
  if (!failed_) send(to_wire(Message::fault, named));
  set_cause(named);
}

void Watchdog::blame(const std::string& symptom) {
  for (const double deadline = seconds_now() + 4; size_ > 1 && !failed_ && seconds_now() < deadline;) {
    still_waiting();
    std::this_thread::sleep_for(20ms);
  }
  const std::string cause = "could not communicate: " + symptom;
  size_ > 1 ? fail(cause) : fail_without_waiting(cause);
  throw_cause();
}

void Watchdog::note_error(const std::string& error, bool stopped) {
  const Lock lock(mutex_);
  progress_.error = error;
  progress_.stopped = stopped;
  send(to_wire(Message::heartbeat, progress(), seconds_now()));
}

void Watchdog::leave(int status) {
  Lock lock(mutex_);
  if (std::exchange(left_, true)) return;
  waiting_until_ = 0;
  send(to_wire(Message::bye, progress(), status));
  // Either side closes only after the other has read everything.
  for (const double deadline = seconds_now() + 3; link_ && seconds_now() < deadline;) {
    if (!link_->has_unsent()) link_->finish();
    changed_.wait_for(lock, 10ms);
  }
  set_cause(text("rank {} has left the job.", rank_));
  lock.unlock();
  if (wake_) ::eventfd_write(wake_.get(), 1);
  if (thread_.joinable()) thread_.join();
  link_ = nullptr;
  hub_ = nullptr;
}

std::vector<std::optional<std::string>> Watchdog::share(const std::string& key, const std::string& payload,
                                                        double seconds) {
  Lock lock(mutex_);
  posts_[rank_] = {key, payload};
  send(to_wire(Message::post, rank_, key, payload));
  const auto matches = [&](const auto& post) { return post.second.first == key; };
  changed_.wait_for(lock, std::chrono::duration<double>(seconds),
                    [&] { return std::ranges::count_if(posts_, matches) == size_ || failed_ || !link_; });
  std::vector<std::optional<std::string>> shared(size_);
  for (auto& post : posts_) {
    if (matches(post)) shared.at(post.first) = std::move(post.second.second);
  }
  std::erase_if(posts_, matches);
  return shared;
}

double Watchdog::clock_offset() const {
  const Lock lock(mutex_);
  return clock_offset_;
}

std::shared_ptr<void> Watchdog::on_tick(std::function<void()> tick) {
  std::shared_ptr<void> handle(new char, [this](const char* key) {
    const std::scoped_lock lock(ticks_mutex_);
    ticks_.erase(key);
    delete key;
  });
  const std::scoped_lock lock(ticks_mutex_);
  ticks_[handle.get()] = std::move(tick);
  return handle;
}

void Watchdog::run() {
  const auto stopping = [&] { return left_ && failed_; };
  double ticked = seconds_now();
  for (Lock lock(mutex_); !stopping();) {
    const auto events = static_cast<short>(POLLIN | (link_ && link_->has_unsent() ? POLLOUT : 0));
    std::array<pollfd, 2> fds{{{link_ ? link_->fd() : -1, events, 0}, {wake_.get(), POLLIN, 0}}};
    lock.unlock();
    ::poll(fds.data(), fds.size(), 100);
    eventfd_t ignored = 0;
    if (fds[1].revents != 0) ::eventfd_read(wake_.get(), &ignored);
    const double elapsed = seconds_now() - ticked;
    if (elapsed >= 0.1) {
      const std::scoped_lock ticking(ticks_mutex_);
      for (const auto& [key, callback] : ticks_) callback();
    }
    lock.lock();
    if (link_ && fds[0].revents != 0) {
      link_->flush();
      const bool open = link_->fill();
      while (const auto message = link_->take()) receive(*message);
      if (!open) link_ = nullptr;
      changed_.notify_all();
    }
    if (elapsed >= 0.1) {
      ticked += elapsed;
      tick(std::min(elapsed, 1.0));
    }
  }
}

void Watchdog::receive(const std::string& message) {
  hub_silent_for_ = 0;
  Unpacker read(message);
  switch (read.next<Message>()) {
    case Message::heartbeat: {
      const auto sent = read.next<double>();
      const double round_trip = seconds_now() - sent;
      // The quickest round trip bounds the error best; ageing it lets the offset follow drift.
      best_round_trip_ *= 1.01;
      if (round_trip > best_round_trip_) break;
      best_round_trip_ = round_trip;
      clock_offset_ = read.next<double>() - (sent + round_trip / 2);
      break;
    }
    case Message::call:
      reply_ = read.next<std::vector<std::string>>();
      progress_.call.clear();
      progress_.error.clear();
      break;
    case Message::post: {
      const int rank = read.next<int>();
      if (rank != rank_) read(posts_[rank].first, posts_[rank].second);
      break;
    }
    case Message::fault: set_cause(read.next<std::string>()); break;
    case Message::bye:
      without_hub_.emplace(size_);
      without_hub_->report(0, read.next<Progress>());
      without_hub_->exited(0, read.next<int>());
      break;
    default: break;
  }
}

void Watchdog::tick(double elapsed) {
  if (left_) return;
  hub_silent_for_ += elapsed;
  since_heartbeat_ += elapsed;
  if (without_hub_) {
    without_hub_->report(rank_, progress());
    if (const auto cause = without_hub_->judge_departures()) set_cause(*cause);
  } else if (!link_) {
    Referee referee(1);
    referee.died(0);
    if (const auto cause = referee.judge(hub_gone_for_ += elapsed)) set_cause(*cause);
  } else if (hub_silent_for_ > progress_.timeout + 3) {
    set_cause(
        text("rank 0 stalled: it has not answered for more than the timeout of {} s.", progress_.timeout));
  }
  // Large jobs report less often, so that the hub keeps up.
  if (since_heartbeat_ < std::clamp(size_ / 4000.0, 0.2, 1.0)) return;
  since_heartbeat_ = 0;
  send(to_wire(Message::heartbeat, progress(), seconds_now()));
}

}  // namespace shardline
