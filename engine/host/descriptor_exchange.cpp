#include "engine/host/descriptor_exchange.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <system_error>

#include "engine/util/clock.h"
#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {
namespace {

sockaddr_un abstract_address(const std::string& name, int rank) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  text("{}-{}", name, rank).copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return address;
}

/// A message with one descriptor, and its place in the list.
struct Parcel {
  Parcel() {
    header.msg_iov = &body;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }
  Parcel(const Parcel&) = delete;
  Parcel& operator=(const Parcel&) = delete;
  ~Parcel() = default;

  struct {
    std::array<char, 16> secret{};
    std::size_t place = 0;
  } content;
  iovec body{&content, sizeof content};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

/// False if the peer has no room for the message now.
bool send_parcel(const Descriptor& socket, sockaddr_un peer, const std::string& secret, std::size_t place,
                 int fd) {
  Parcel parcel;
  secret.copy(parcel.content.secret.data(), parcel.content.secret.size());
  parcel.content.place = place;
  parcel.header.msg_name = &peer;
  parcel.header.msg_namelen = sizeof peer;
  cmsghdr* rights = CMSG_FIRSTHDR(&parcel.header);
  rights->cmsg_len = CMSG_LEN(sizeof fd);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), &fd, sizeof fd);
  if (::sendmsg(socket.get(), &parcel.header, MSG_NOSIGNAL) >= 0) return true;
  if (errno == EAGAIN || errno == ETOOMANYREFS) return false;
  throw std::system_error(errno, std::generic_category(), "cannot pass memory to another rank of this host");
}

/// False if no message is waiting.
bool receive_parcel(const Descriptor& socket, const std::string& secret,
                    const std::vector<Descriptor*>& into) {
  Parcel parcel;
  if (::recvmsg(socket.get(), &parcel.header, MSG_CMSG_CLOEXEC) < 0) return false;
  int fd = -1;
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&parcel.header)) std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
  Descriptor received(fd);
  if (!std::ranges::equal(parcel.content.secret, secret)) return true;
  if (!received)
    throw Error("this process has too many open files to map its peers' memory. Raise ulimit -n.");
  *into.at(parcel.content.place) = std::move(received);
  return true;
}

}  // namespace

DescriptorExchange::DescriptorExchange(Team team, const Call& call)
    : team_(std::move(team)),
      socket_(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)),
      name_("shardline-" + team_.broadcast(call, random_token())),
      secret_(team_.broadcast(call, random_token())) {
  const sockaddr_un address = abstract_address(name_, team_.rank());
  if (::bind(socket_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot open a socket to the ranks of this host");
}

void DescriptorExchange::share(const std::vector<Descriptor*>& descriptors, const Call& call) const {
  std::vector<std::pair<int, std::size_t>> unsent;  // to whom, and which
  for (std::size_t place = 0; place < descriptors.size(); ++place) {
    for (int peer = 0; *descriptors[place] && peer < team_.size(); ++peer) {
      if (peer != team_.rank()) unsent.emplace_back(peer, place);
    }
  }
  const auto is_open = [](const Descriptor* descriptor) { return static_cast<bool>(*descriptor); };
  constexpr double kPatience = 60;  // the ranks have just met, and one that failed here sends nothing more
  for (const double deadline = seconds_now() + std::min(call.timeout, kPatience);;) {
    std::erase_if(unsent, [&](const auto& each) {
      return send_parcel(socket_, abstract_address(name_, each.first), secret_, each.second,
                         descriptors[each.second]->get());
    });
    while (receive_parcel(socket_, secret_, descriptors)) {
    }
    if (unsent.empty() && std::ranges::all_of(descriptors, is_open)) return;
    if (seconds_now() > deadline) throw Error("the ranks of this host did not pass on their memory in time.");
    team_.watchdog().poll();
    pollfd arrival{socket_.get(), POLLIN, 0};
    ::poll(&arrival, 1, unsent.empty() ? 50 : 1);
  }
}

}  // namespace shardline
