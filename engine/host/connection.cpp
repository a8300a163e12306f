#include "engine/host/connection.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <array>
#include <vector>

#include "engine/util/clock.h"

namespace shardline {
namespace {

constexpr double kSecondsToClose = 3;

}  // namespace

Connection::Connection(std::unique_ptr<Link> link, double network_timeout)
    : network_timeout_(network_timeout),
      link_(std::move(link)),
      wake_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {}

void Connection::listen(Listener listener) {
  thread_ = std::jthread(
      [this, listener = std::move(listener)](const std::stop_token& stop) { run(stop, listener); });
}

void Connection::send(const std::string& message) {
  const std::scoped_lock lock(mutex_);
  if (!link_ || closing_) return;
  link_->send(message);
  if (link_->has_unsent()) ::eventfd_write(wake_.get(), 1);
}

void Connection::close() {
  if (!thread_.joinable()) return;
  thread_.request_stop();
  ::eventfd_write(wake_.get(), 1);
  thread_.join();
}

void Connection::run(const std::stop_token& stop, const Listener& listener) {
  for (double ticked = seconds_now(); !stop.stop_requested();) {
    if (wait()) read(listener);
    const double elapsed = seconds_now() - ticked;
    if (elapsed < kTick) continue;
    ticked += elapsed;
    drop_if_lost();
    // A long gap means that this process was suspended, which says nothing about the others.
    listener.tick(std::min(elapsed, 1.0));
  }
  // Closing a socket with unread input would discard what is still on its way out. So this end says
  // that nothing follows, and reads until the hub has closed its end.
  std::unique_lock lock(mutex_);
  closing_ = true;
  for (const double deadline = seconds_now() + kSecondsToClose; link_ && seconds_now() < deadline;) {
    if (!link_->has_unsent()) link_->finish();
    lock.unlock();
    if (wait()) read(listener);
    lock.lock();
  }
  link_ = nullptr;
  open_ = false;
}

void Connection::drop_if_lost() {
  const std::scoped_lock lock(mutex_);
  if (!link_ || !link_->lost_for(network_timeout_)) return;
  link_ = nullptr;
  open_ = false;
}

bool Connection::wait() {
  std::unique_lock lock(mutex_);
  const auto events = static_cast<short>(POLLIN | (link_ && link_->has_unsent() ? POLLOUT : 0));
  std::array<pollfd, 2> fds{{{link_ ? link_->fd() : -1, events, 0}, {wake_.get(), POLLIN, 0}}};
  lock.unlock();
  ::poll(fds.data(), fds.size(), static_cast<int>(1000 * kTick));
  eventfd_t ignored = 0;
  if (fds[1].revents != 0) ::eventfd_read(wake_.get(), &ignored);
  return fds[0].revents != 0;
}

void Connection::read(const Listener& listener) {
  std::unique_lock lock(mutex_);
  link_->flush();
  const bool open = link_->fill();
  std::vector<std::string> messages;
  while (auto message = link_->take()) messages.push_back(std::move(*message));
  if (!open) link_ = nullptr;
  lock.unlock();
  for (const std::string& message : messages) listener.receive(message);
  open_ = open;
}

}  // namespace shardline
