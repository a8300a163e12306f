#include "engine/host/watchdog.h"

#include <algorithm>

#include "engine/host/connection.h"
#include "engine/host/hub.h"
#include "engine/host/wire.h"
#include "engine/util/failure.h"
#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {
namespace {

using namespace std::chrono_literals;

/// Whether this thread runs the program's signal handlers from inside one of our waits.
thread_local bool in_signal_handler = false;

std::int64_t counted_bytes(const std::string& message) {
  return message.starts_with(to_wire(Message::heartbeat)) ? 0 : std::ssize(message);
}

}  // namespace

Watchdog::Watchdog() = default;

Watchdog::Watchdog(int rank, const JobSettings& settings, std::unique_ptr<Link> link,
                   std::unique_ptr<Hub> hub)
    : rank_(rank),
      size_(settings.size),
      hub_(std::move(hub)),
      progress_{.doing = "start-up", .timeout = settings.timeout},
      timeout_(settings.timeout),
      connection_(std::make_unique<Connection>(std::move(link), settings.network_timeout)) {
  send(to_wire(Message::hello, settings.token, rank));
  send_heartbeat();
  connection_->listen(
      {[this](const std::string& message) { receive(message); }, [this](double elapsed) { tick(elapsed); }});
}

Watchdog::~Watchdog() { leave(0); }

Progress Watchdog::progress() const {
  Progress now = progress_;
  now.waited = seconds_now() - waiting_until_ < 0.5 ? waiting_until_ - waiting_since_ : 0;
  return now;
}

void Watchdog::send(const std::string& message) {
  traffic_ += counted_bytes(message);
  if (connection_) connection_->send(message);
}

void Watchdog::send_heartbeat() {
  since_heartbeat_ = 0;
  heartbeat_answered_ = false;
  send(to_wire(Message::heartbeat, progress(), seconds_now()));
}

void Watchdog::check_caller(const std::string& call) const {
  if (inherited()) {
    throw Error(
        text("{} was called in a process that rank {} forked, such as a data loader's worker. Only the "
             "rank's own process can make collective calls.",
             call, rank_));
  }
  if (in_signal_handler) {
    throw Error(
        text("{} on rank {} was called from a signal handler, while the rank waited for the others.\n"
             "Only set a flag in the handler, or call engine.save_if_preempted() after each step.",
             call, rank_));
  }
}

std::string Watchdog::call_hub(const Call& call, int team, Request request) {
  check_caller(call.name);
  check();
  Lock lock(mutex_);
  if (!progress_.call.empty()) {
    // The other ranks' threads may have come in another order, so none of the calls can be trusted to end.
    const std::string cause =
        text("called {} while another thread was in {}.\nMake collective calls from one thread at a time.",
             call.name, progress_.call);
    lock.unlock();
    fail(cause);
    throw_cause();
  }
  progress_.call = call.name;
  progress_.advice = call.advice;
  progress_.team = team;
  progress_.timeout = call.timeout;
  waiting_until_ = 0;
  request.sequence = sequences_[team];
  send(to_wire(Message::call, progress(), request));
  while (!changed_.wait_for(lock, interrupt ? 50ms : 1000ms, [&] { return result_ || failed_; })) {
    lock.unlock();
    run_interrupt();
    lock.lock();
  }
  if (!result_) throw_cause();
  progress_.call.clear();
  progress_.advice.clear();
  progress_.location.clear();
  progress_.error.clear();
  progress_.timeout = timeout_;
  return *std::exchange(result_, std::nullopt);
}

void Watchdog::launching(const char* doing, double timeout) {
  check_caller(doing);
  check();
  const Lock lock(mutex_);
  ++progress_.launched;
  progress_.doing = doing;
  progress_.timeout = timeout_ = timeout;
  progress_.location.clear();
  progress_.error.clear();
  waiting_until_ = 0;
}

double Watchdog::timeout() const {
  const Lock lock(mutex_);
  return timeout_;
}

void Watchdog::throw_cause() const { throw RankError(text("RankError on rank {}: {}", rank_, cause_)); }

void Watchdog::check() const {
  if (failed_) throw_cause();  // needs no lock: the cause never changes once it is set
}

void Watchdog::run_interrupt() {
  // A lone rank waits for nobody. Its interrupt is left until the call has ended, with the step whole.
  if (!interrupt || size_ == 1 || in_signal_handler) return;
  in_signal_handler = true;
  try {
    interrupt();
    in_signal_handler = false;
  } catch (...) {
    in_signal_handler = false;
    // Python adds a traceback after an empty line.
    const std::string message = Failure::current().message;
    fail("was interrupted by " +
         message.substr(0, std::min(message.find(": <EMPTY MESSAGE>"), message.find("\n\n"))));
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
  mailbox_.close();
}

void Watchdog::fail(const std::string& cause) {
  if (inherited()) return;
  const std::string named = text("rank {} {}", rank_, cause);
  Lock lock(mutex_);
  if (failed_ || size_ == 1) return;
  send(to_wire(Message::fault, named));
  // The hub's echo shows that the others have been told, so this process may now end.
  changed_.wait_for(lock, 2s, [&] { return failed_ || !connection_->open(); });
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
  if (inherited()) return;
  const Lock lock(mutex_);
  progress_.error = error;
  progress_.stopped = stopped;
  send_heartbeat();
}

void Watchdog::note_location(const std::string& location) {
  const Lock lock(mutex_);
  progress_.location = location;
  send_heartbeat();
}

void Watchdog::note_exiting() {
  const Lock lock(mutex_);
  progress_.exiting = true;
  send_heartbeat();
}

void Watchdog::leave(int status) {
  Lock lock(mutex_);
  if (std::exchange(left_, true)) return;
  waiting_until_ = 0;
  send(to_wire(Message::bye, progress(), status));
  lock.unlock();
  if (connection_) connection_->close();
  hub_ = nullptr;
  lock.lock();
  set_cause(text("rank {} has left the job.", rank_));
}

std::vector<std::optional<std::string>> Watchdog::share(const std::string& key, const std::string& payload,
                                                        double seconds) {
  mailbox_.post(Mailbox::kEveryone, key, payload);
  return mailbox_.collect(key, size_, seconds);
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

void Watchdog::receive(const std::string& message) {
  Lock lock(mutex_);
  hub_silent_for_ = 0;
  traffic_ += counted_bytes(message);
  Unpacker read(message);
  switch (read.next<Message>()) {
    case Message::heartbeat: {
      const auto sent = read.next<double>();
      clock_offset_.observe(sent, read.next<double>(), seconds_now());
      overdue_ = read.next<bool>();
      heartbeat_answered_ = true;
      break;
    }
    case Message::call: {
      // A result that is not for the call in progress is never taken for it.
      if (read.next<int>() != progress_.team) break;
      if (read.next<std::uint64_t>() != sequences_[progress_.team]) break;
      ++sequences_[progress_.team];
      result_ = read.next<std::string>();
      lock.unlock();  // or the caller would wake only to wait for the lock
      changed_.notify_all();
      break;
    }
    case Message::post: {
      const int sender = read.next<int>();
      read.next<int>();
      auto key = read.next<std::string>();
      mailbox_.deliver(sender, std::move(key), read.next<std::string>());
      break;
    }
    case Message::fault: set_cause(read.next<std::string>()); break;
    case Message::bye:
      without_hub_ = std::make_unique<Referee>(size_);
      without_hub_->report(0, read.next<Progress>());
      without_hub_->exited(0, read.next<int>());
      break;
    default: break;
  }
}

void Watchdog::tick(double elapsed) {
  {
    const std::scoped_lock ticking(ticks_mutex_);
    for (const auto& [key, callback] : ticks_) callback();
  }
  const Lock lock(mutex_);
  if (left_) return;
  if (!connection_->open()) {
    mailbox_.close();
    changed_.notify_all();
  }
  if (const auto cause = judge_hub(elapsed)) set_cause(*cause);
  // Large jobs report less often, so that the hub keeps up. If it still falls behind, reports must not pile
  // up.
  since_heartbeat_ += elapsed;
  if (heartbeat_answered_ && since_heartbeat_ >= std::clamp(size_ / 4000.0, 0.2, 1.0)) send_heartbeat();
}

std::optional<std::string> Watchdog::judge_hub(double elapsed) {
  if (without_hub_) {
    Progress own = progress();
    own.team = 0;  // every team's collectives need the hub, and so rank 0
    without_hub_->report(rank_, std::move(own));
    return without_hub_->judge_departures();
  }
  if (!connection_->open()) {
    Referee referee(1);
    referee.died(0);
    return referee.judge(hub_gone_for_ += elapsed);
  }
  hub_silent_for_ += elapsed;
  if (hub_silent_for_ <= progress_.timeout + 3) return std::nullopt;
  return text("rank 0 stalled: it has not answered for more than the timeout of {} s.{}{}", progress_.timeout,
              progress_.advice.empty() ? "" : "\n", progress_.advice);
}

}  // namespace shardline
