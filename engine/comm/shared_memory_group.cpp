// Collectives between the CPU ranks of one host, through an anonymous file that the kernel frees
// when the last of them ends, however it ends.
#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <climits>
#include <deque>
#include <filesystem>
#include <span>

#include "engine/comm/group.h"
#include "engine/util/descriptor.h"
#include "engine/util/text.h"
#include "kernels/cpu/kernels.h"

namespace shardline {
namespace {

constexpr std::int64_t kLine = 64;
/// What a rank writes in one round. Larger rounds fall out of the cache before they are read.
constexpr std::int64_t kLargestRound = 1 << 20;

/// The file holds a counter for each rank, then two outboxes for each rank. A round fills one
/// outbox, meets the others, and reads theirs. Rounds alternate between the two, so a rank that
/// fills one again has met, one round later, everyone who read it.
struct Layout {
  std::int64_t ranks;
  std::int64_t piece;  ///< The part of an outbox that is for one peer.

  [[nodiscard]] std::int64_t outbox() const { return piece * ranks; }
  [[nodiscard]] std::int64_t bytes() const { return ranks * (kLine + 2 * outbox()); }
};

/// The transfers between two ranks, as one stream of bytes.
class ByteStream {
 public:
  void add(const View& view) { rest_.emplace_back(view.data, view.bytes()); }
  [[nodiscard]] bool empty() const { return rest_.empty(); }

  /// Calls `copy` with each run of the next `bytes` bytes, and its offset among them.
  void advance(std::size_t bytes, c10::function_ref<void(std::span<std::byte>, std::size_t)> copy) {
    for (std::size_t done = 0; done < bytes && !empty();) {
      const std::size_t count = std::min(bytes - done, rest_.front().size());
      copy(rest_.front().first(count), done);
      done += count;
      rest_.front() = rest_.front().subspan(count);
      if (rest_.front().empty()) rest_.pop_front();
    }
  }

 private:
  std::deque<std::span<std::byte>> rest_;
};

class SharedMemoryGroup final : public Group {
 public:
  SharedMemoryGroup(const Team& team, Layout layout, std::shared_ptr<std::byte> memory)
      : team_(team), layout_(layout), memory_(std::move(memory)) {}

  void reduce_scatter(const View& whole, const Sum& sum) override {
    const std::int64_t size = kernels::size_of(whole.dtype);
    for (std::int64_t at = 0; at < sum.shard.count; at += layout_.piece / size) {
      const std::int64_t count = std::min(layout_.piece / size, sum.shard.count - at);
      const auto piece = [&](int rank) { return whole.data + (rank * sum.shard.count + at) * size; };
      for_peers([&](int peer) {
        std::memcpy(outbox(team_.rank()) + peer * layout_.piece, piece(peer), count * size);
      });
      const std::byte* inbox = outbox(0) + team_.rank() * layout_.piece;
      meet();
      kernels::AccumulateArgs args = accumulate_args(sum, {});
      args.dtype = whole.dtype;
      args.shard = sum.shard.part(at, count).data;
      args.first = at;
      args.count = count;
      args.pieces = team_.size();
      args.own_index = team_.rank();
      args.own = piece(team_.rank());
      args.others = inbox;
      args.stride = layout_.outbox() / size;
      kernels::cpu::accumulate(args);
    }
  }

  void all_gather(const View& whole) override {
    const std::int64_t shard = whole.bytes() / team_.size();
    for (std::int64_t at = 0; at < shard; at += layout_.piece) {
      const std::int64_t bytes = std::min(layout_.piece, shard - at);
      // This is the piece that a reduce leaves unused.
      const auto slot = [&, first = outbox(0)](int rank) {
        return first + rank * (layout_.outbox() + layout_.piece);
      };
      std::memcpy(slot(team_.rank()), whole.data + team_.rank() * shard + at, bytes);
      meet();
      for_peers([&](int peer) { std::memcpy(whole.data + peer * shard + at, slot(peer), bytes); });
    }
  }

  void broadcast(const View& bytes) override {
    for (std::int64_t at = 0; at < bytes.bytes(); at += layout_.outbox()) {
      const std::int64_t count = std::min(layout_.outbox(), bytes.bytes() - at);
      std::byte* box = outbox(0);
      if (team_.rank() == 0) std::memcpy(box, bytes.data + at, count);
      meet();
      if (team_.rank() != 0) std::memcpy(bytes.data + at, box, count);
    }
  }

  void all_reduce(const View& values, std::int64_t maxima) override {
    all_reduce_by_gather(*this, team_, values, maxima);
  }

  void all_to_all(const std::vector<Transfer>& sends, const std::vector<Transfer>& receives) override {
    std::vector<ByteStream> outgoing(team_.size());
    std::vector<ByteStream> incoming(team_.size());
    for (const auto& [peer, bytes] : sends) outgoing[peer].add(bytes);
    for (const auto& [peer, bytes] : receives) incoming[peer].add(bytes);
    for (bool more = true; more;) {
      const auto piece = [&, first = outbox(0)](int from, int to) {
        return first + from * layout_.outbox() + to * layout_.piece;
      };
      for_peers([&](int peer) {
        outgoing[peer].advance(layout_.piece, [&](std::span<std::byte> run, std::size_t at) {
          std::memcpy(piece(team_.rank(), peer) + at, run.data(), run.size());
        });
      });
      // A rank's piece for itself says whether it needs another round.
      more = !std::ranges::all_of(outgoing, &ByteStream::empty);
      *piece(team_.rank(), team_.rank()) = static_cast<std::byte>(more);
      meet();
      for_peers([&](int peer) {
        incoming[peer].advance(layout_.piece, [&](std::span<std::byte> run, std::size_t at) {
          std::memcpy(run.data(), piece(peer, team_.rank()) + at, run.size());
        });
        more = more || *piece(peer, peer) != std::byte{0};
      });
    }
  }

  [[nodiscard]] std::string_view name() const override { return "shared memory"; }
  [[nodiscard]] std::int64_t scratch_bytes() const override { return layout_.bytes() / team_.size(); }

 private:
  template <class Visit>
  void for_peers(const Visit& visit) const {
    for (int n = 1; n < team_.size(); ++n) visit((team_.rank() + n) % team_.size());
  }

  [[nodiscard]] std::uint32_t& counter(int rank) const {
    return *reinterpret_cast<std::uint32_t*>(memory_.get() + rank * kLine);
  }

  [[nodiscard]] std::byte* outbox(int rank) const {
    return memory_.get() + team_.size() * kLine + (round_ % 2 * team_.size() + rank) * layout_.outbox();
  }

  void meet() {
    const std::uint32_t before = round_++;
    std::atomic_ref(counter(team_.rank())).store(round_, std::memory_order_release);
    ::syscall(SYS_futex, &counter(team_.rank()), FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
    // Sleeping, not spinning: the core is wanted for compute.
    for_peers([&](int peer) {
      while (std::atomic_ref(counter(peer)).load(std::memory_order_acquire) == before) {
        team_.watchdog().check();
        const timespec patience{0, 50'000'000};
        ::syscall(SYS_futex, &counter(peer), FUTEX_WAIT, before, &patience, nullptr, 0);
      }
    });
  }

  Team team_;
  Layout layout_;
  std::shared_ptr<std::byte> memory_;
  std::uint32_t round_ = 0;
};

std::shared_ptr<std::byte> map(const Descriptor& file, std::int64_t bytes) {
  void* memory = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (memory == MAP_FAILED) return nullptr;
  return {static_cast<std::byte*>(memory), [bytes](std::byte* mapped) { ::munmap(mapped, bytes); }};
}

}  // namespace

std::unique_ptr<Group> shared_memory_group(const Team& team, const GroupOptions& options) {
  const std::int64_t round = std::min(options.largest_bytes / 2, kLargestRound);
  const Layout layout{team.size(), std::max<std::int64_t>(round / team.size() / kLine, 16) * kLine};
  Descriptor file;
  std::vector<std::string> offer;  // the file's path, and its name
  if (team.rank() == 0) {
    const std::string name = "shardline-" + random_token();
    file = Descriptor(::memfd_create(name.c_str(), MFD_CLOEXEC));
    // Reserving the pages now turns a shortage into a fallback, instead of a bus error later.
    if (file && ::fallocate(file.get(), 0, 0, layout.bytes()) == 0) {
      offer = {text("/proc/{}/fd/{}", ::getpid(), file.get()), name};
    }
  }
  offer = team.broadcast(options.start_up(), offer);
  if (offer.empty()) return nullptr;
  if (team.rank() != 0) {
    // In another process namespace the same path is some other process's file.
    std::error_code error;
    if (std::filesystem::read_symlink(offer[0], error).string().find(offer[1]) != std::string::npos) {
      file = Descriptor(::open(offer[0].c_str(), O_RDWR | O_CLOEXEC));
    }
  }
  auto memory = file ? map(file, layout.bytes()) : nullptr;
  if (team.any(options.start_up(), !memory)) return nullptr;
  return std::make_unique<SharedMemoryGroup>(team, layout, std::move(memory));
}

}  // namespace shardline
