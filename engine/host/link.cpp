#include "engine/host/link.h"

#include <fcntl.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <memory>
#include <mutex>
#include <set>
#include <system_error>

#include "engine/host/wire.h"

namespace shardline {
namespace {

constexpr int kSocketType = SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK;

void set_option(int fd, int level, int name, int value) {
  ::setsockopt(fd, level, name, &value, sizeof value);
}

/// A forked data-loader worker would hold a dead rank's links open, and hide its death.
struct ForkGuard {
  std::mutex mutex;
  std::set<int> links;

  static ForkGuard& instance() {
    static ForkGuard* const guard = [] {
      ::pthread_atfork([] { instance().mutex.lock(); }, [] { instance().mutex.unlock(); },
                       [] {
                         const Descriptor nothing(::open("/dev/null", O_RDWR | O_CLOEXEC));
                         for (const int fd : instance().links) ::dup3(nothing.get(), fd, O_CLOEXEC);
                         instance().mutex.unlock();
                       });
      return new ForkGuard;
    }();
    return *guard;
  }
};

std::string name_of(int fd, decltype(&::getsockname) get, bool port) {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> service{};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  if (get(fd, generic, &size) == 0) {
    ::getnameinfo(generic, size, host.data(), host.size(), service.data(), service.size(),
                  NI_NUMERICHOST | NI_NUMERICSERV);
  }
  return port ? service.data() : host.data();
}

template <class Address>
Descriptor bound(int family, const Address& address) {
  Descriptor socket(::socket(family, kSocketType, 0));
  if (!socket) return socket;
  set_option(socket.get(), SOL_SOCKET, SO_REUSEADDR, 1);
  if (family == AF_INET6) set_option(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (::bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      ::listen(socket.get(), SOMAXCONN) != 0) {
    return Descriptor();
  }
  return socket;
}

}  // namespace

Descriptor listen_on(int port, bool loopback_only) {
  if (!loopback_only) {
    sockaddr_in6 any{};
    any.sin6_family = AF_INET6;
    any.sin6_port = htons(port);
    if (Descriptor socket = bound(AF_INET6, any)) return socket;
  }
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_port = htons(port);
  address.sin_addr.s_addr = htonl(loopback_only ? INADDR_LOOPBACK : INADDR_ANY);
  if (Descriptor socket = bound(AF_INET, address)) return socket;
  throw std::system_error(errno, std::generic_category());
}

int port_of(const Descriptor& socket) { return std::stoi(name_of(socket.get(), &::getsockname, true)); }

Descriptor try_connect(const std::string& host, int port, std::string& why) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int error = ::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found)) {
    why = ::gai_strerror(error);
    return Descriptor();
  }
  const std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)> list(found, &::freeaddrinfo);
  for (const addrinfo* at = found; at != nullptr; at = at->ai_next) {
    Descriptor socket(::socket(at->ai_family, kSocketType, 0));
    int error = socket && ::connect(socket.get(), at->ai_addr, at->ai_addrlen) == 0 ? 0 : errno;
    if (error == EINPROGRESS) {
      pollfd writable{socket.get(), POLLOUT, 0};
      socklen_t size = sizeof error;
      error = ETIMEDOUT;
      if (::poll(&writable, 1, 1000) > 0) ::getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size);
    }
    if (error == 0) return socket;
    why = std::generic_category().message(error);
  }
  return Descriptor();
}

std::string interface_of(const std::string& address) {
  ifaddrs* found = nullptr;
  if (::getifaddrs(&found) != 0) return "";
  const std::unique_ptr<ifaddrs, decltype(&::freeifaddrs)> list(found, &::freeifaddrs);
  for (const ifaddrs* at = found; at != nullptr; at = at->ifa_next) {
    std::array<char, NI_MAXHOST> host{};
    const bool named =
        at->ifa_addr != nullptr && ::getnameinfo(at->ifa_addr, sizeof(sockaddr_in6), host.data(), host.size(),
                                                 nullptr, 0, NI_NUMERICHOST) == 0;
    if (named && address == host.data()) return at->ifa_name;
  }
  return "";
}

std::int64_t allow_descriptors(std::int64_t wanted) {
  std::error_code ignored;
  const std::int64_t open = std::distance(std::filesystem::directory_iterator("/proc/self/fd", ignored), {});
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return wanted;
  limit.rlim_cur = std::clamp<rlim_t>(open + wanted, limit.rlim_cur, limit.rlim_max);
  ::setrlimit(RLIMIT_NOFILE, &limit);
  return static_cast<std::int64_t>(std::min<rlim_t>(limit.rlim_cur, open + wanted)) - open;
}

Link::Link(Descriptor socket) : socket_(std::move(socket)) {
  set_option(fd(), IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(fd(), SOL_SOCKET, SO_KEEPALIVE, 1);
  // An idle link is probed, so that lost_for() has something to go by.
  set_option(fd(), IPPROTO_TCP, TCP_KEEPIDLE, 1);
  set_option(fd(), IPPROTO_TCP, TCP_KEEPINTVL, 5);
  set_option(fd(), IPPROTO_TCP, TCP_KEEPCNT, 127);
  const std::scoped_lock lock(ForkGuard::instance().mutex);
  ForkGuard::instance().links.insert(fd());
}

Link::~Link() {
  const std::scoped_lock lock(ForkGuard::instance().mutex);
  ForkGuard::instance().links.erase(fd());
}

std::string Link::local_address() const { return name_of(fd(), &::getsockname, false); }
std::string Link::peer_address() const { return name_of(fd(), &::getpeername, false); }

Link::Frame Link::frame(const std::string& message) {
  return std::make_shared<const std::string>(to_wire(message));
}

void Link::send(Frame frame) {
  out_.push_back(std::move(frame));
  flush();
}

void Link::flush() {
  while (has_unsent()) {
    const std::string& first = *out_.front();
    const ssize_t count = ::send(fd(), first.data() + sent_, first.size() - sent_, MSG_NOSIGNAL);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
    // On a broken socket the frame is dropped. fill() reports the loss, after what the peer still sent.
    sent_ = count < 0 ? first.size() : sent_ + count;
    if (sent_ < first.size()) continue;
    out_.pop_front();
    sent_ = 0;
  }
}

void Link::finish() { ::shutdown(fd(), SHUT_WR); }

bool Link::lost_for(double seconds) const {
  // TCP_USER_TIMEOUT would be simpler, but it also ends a link whose peer answers with a full buffer.
  tcp_info info{};
  socklen_t size = sizeof info;
  if (::getsockopt(fd(), IPPROTO_TCP, TCP_INFO, &info, &size) != 0) return false;
  const bool unanswered = info.tcpi_retransmits >= 2 || info.tcpi_probes >= 2;
  return unanswered && std::min(info.tcpi_last_ack_recv, info.tcpi_last_data_recv) > 1000 * seconds;
}

bool Link::fill() {
  std::array<char, 1 << 16> chunk;  // NOLINT(*-member-init): recv fills what is read
  const ssize_t count = ::recv(fd(), chunk.data(), chunk.size(), 0);
  if (count > 0) in_.append(chunk.data(), count);
  return count > 0 || (count < 0 && (errno == EAGAIN || errno == EINTR));
}

std::optional<std::string> Link::take(std::size_t limit) {
  constexpr std::size_t kHeader = sizeof(std::size_t);
  if (in_.size() < kHeader) return std::nullopt;
  const auto size = from_wire<std::size_t>(in_);
  if (size > limit) throw std::length_error("a message from another rank is too long");
  if (in_.size() < kHeader + size) return std::nullopt;
  std::string message = in_.substr(kHeader, size);
  in_.erase(0, kHeader + size);
  return message;
}

}  // namespace shardline
