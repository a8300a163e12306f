// Memory that the simulator's processes share. Each piece ends in a log of the accesses to it, which all of
// them check. So a read that is not ordered with a peer's write is reported, whichever of the two happens
// first.
#include <sys/mman.h>

#include <atomic>
#include <cstring>
#include <mutex>
#include <set>
#include <thread>

#include "engine/util/text.h"
#include "tests/sim/accelerator.h"

namespace sim {
namespace {

using shardline::Descriptor;
using shardline::View;

constexpr const char* kCopyEngine = "a copy engine";

struct Log {
  struct Entry {
    std::int64_t begin, end, tick;
    int stream;
    bool writes;
  };

  std::atomic_flag locked;
  std::size_t count;
  std::array<Entry, 2000> entries;
};

struct MappedPiece {
  std::int64_t bytes;
  std::shared_ptr<Log> log;
  bool read_only;
  bool offloaded;
};

struct Mappings {
  std::mutex mutex;
  std::map<const char*, MappedPiece> pieces;
  std::int64_t slow_accesses = 0;
  std::int64_t host_memory = INT64_MAX;
  bool peer_access = true;
};

Mappings& mappings() {
  static auto* const instance = new Mappings;
  return *instance;
}

void log_access(Log& log, const Log::Entry& now, const std::string& kernel, const Clock& clock) {
  while (log.locked.test_and_set()) std::this_thread::yield();
  const auto is_superseded = [&](const Log::Entry& old) {
    if (old.end <= now.begin || now.end <= old.begin) return false;
    const bool ordered = clock.at(old.stream) >= old.tick;
    if (!ordered && (old.writes || now.writes)) {
      report_race(shardline::text("{} did not wait for a {} of shared memory by device {}", kernel,
                                  old.writes ? "write" : "read", old.stream / kStreamsPerDevice));
    }
    return ordered && now.begin <= old.begin && old.end <= now.end && (now.writes || !old.writes);
  };
  log.count = std::remove_if(log.entries.begin(), log.entries.begin() + log.count, is_superseded) -
              log.entries.begin();
  log.entries.at(log.count++) = now;
  log.locked.clear();
}

class SimulatedMapper final : public shardline::Mapper {
 public:
  SimulatedMapper(c10::Device device, bool offloaded) : device_(device), offloaded_(offloaded) {}

  [[nodiscard]] std::int64_t granularity() const override { return host_->granularity(); }

  Descriptor create(std::int64_t bytes) override {
    if (!offloaded_) charge(device_, bytes);
    Descriptor file = host_->create(bytes);
    TORCH_CHECK(::ftruncate(file.get(), bytes + std::int64_t{sizeof(Log)}) == 0);
    created_.insert(file.get());
    return file;
  }

  View map(const std::vector<Piece>& pieces, Access access) override {
    const View host = host_->map(pieces, access);
    const std::scoped_lock lock(mappings().mutex);
    std::int64_t charged = 0;
    const char* next = host.get<char>();
    for (const Piece& piece : pieces) {
      TORCH_CHECK(offloaded_ || mappings().peer_access, "the simulated devices have no peer access");
      charged += created_.erase(piece.handle.get()) > 0 && !offloaded_ ? piece.bytes : 0;
      void* log =
          ::mmap(nullptr, sizeof(Log), PROT_READ | PROT_WRITE, MAP_SHARED, piece.handle.get(), piece.bytes);
      mappings().pieces[std::exchange(next, next + piece.bytes)] = {
          piece.bytes,
          {static_cast<Log*>(log), [](Log* mapped) { ::munmap(mapped, sizeof(Log)); }},
          access != Access::read_write,
          offloaded_};
    }
    const auto unmap = [host, charged, device = device_](void* /*nothing*/) {
      charge(device, -charged);
      const std::scoped_lock again(mappings().mutex);
      auto& all = mappings().pieces;
      all.erase(all.lower_bound(host.get<char>()), all.lower_bound(host.get<char>() + host.count));
    };
    View view = View::over(host.data, host.count, device_, {nullptr, unmap});
    view.offloaded = offloaded_;
    return view;
  }

  void copy(const View& to, const View& from) override {
    begin_kernel(device_, kCopyEngine);
    access(from.data, from.bytes(), false);
    access(to.data, to.bytes(), true);
    std::memcpy(to.data, from.data, from.bytes());
  }

 private:
  c10::Device device_;
  bool offloaded_;
  std::unique_ptr<Mapper> host_ = shardline::host_mapper();
  std::set<int> created_;  ///< And not yet mapped.
};

}  // namespace

bool access_mapped(const char* begin, const char* end, bool writes, const std::string& kernel, int stream,
                   const Clock& clock) {
  const std::scoped_lock lock(mappings().mutex);
  auto at = mappings().pieces.upper_bound(begin);
  if (at == mappings().pieces.begin()) return false;
  if (--at; begin >= at->first + at->second.bytes) return false;
  TORCH_CHECK(!writes || !at->second.read_only, kernel, " wrote to a read-only mapping");
  if (kernel != kCopyEngine && (at->second.read_only || at->second.offloaded)) ++mappings().slow_accesses;
  for (; at != mappings().pieces.end() && at->first < end; ++at) {
    const auto& [start, piece] = *at;
    log_access(*piece.log,
               {std::max<std::int64_t>(begin - start, 0), std::min<std::int64_t>(end - start, piece.bytes),
                clock.at(stream), stream, writes},
               kernel, clock);
  }
  return true;
}

std::unique_ptr<shardline::Mapper> make_mapper(c10::Device device, bool offloaded) {
  return std::make_unique<SimulatedMapper>(device, offloaded);
}

std::int64_t slow_accesses() { return mappings().slow_accesses; }
std::int64_t host_memory() { return mappings().host_memory; }
void set_host_memory(std::int64_t bytes) { mappings().host_memory = bytes; }
void set_peer_access(bool available) { mappings().peer_access = available; }

}  // namespace sim
