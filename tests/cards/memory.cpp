// The memory that a process has of the cards or has pinned, who may use it, and copies.
#include <sys/mman.h>

#include <cstring>
#include <map>

#include "tests/cards/driver.h"

namespace cards {
namespace {

constexpr std::uint32_t kAllCards = ~0U;

struct Regions {
  std::mutex mutex;
  std::map<const std::byte*, Region> all;
};

Regions& regions() {
  static auto* const instance = new Regions;
  return *instance;
}

std::string name_of(int place) { return place == kHost ? "the host" : text("card {}", place); }

/// The parts of a range, up to the first byte that is in no region. A range may pass from one mapping
/// into the next, but not out of an allocation.
std::vector<Region> parts_of(const void* address, std::size_t bytes) {
  std::vector<Region> parts;
  const auto* next = static_cast<const std::byte*>(address);
  const std::byte* end = next + bytes;
  const std::scoped_lock lock(regions().mutex);
  auto at = regions().all.upper_bound(next);
  if (at == regions().all.begin()) return parts;
  for (--at;
       at != regions().all.end() && at->first <= next && next < std::min(end, at->first + at->second.bytes);
       ++at) {
    if (!parts.empty() &&
        (parts.back().kind != Region::Kind::mapped || at->second.kind != Region::Kind::mapped))
      break;
    Region& part = parts.emplace_back(at->second);
    part.contents += next - at->first;
    part.bytes = std::min(end, at->first + at->second.bytes) - next;
    next += part.bytes;
  }
  return parts;
}

void require_whole(const std::vector<Region>& parts, std::size_t bytes, int code) {
  std::size_t covered = 0;
  for (const Region& part : parts) covered += part.bytes;
  require(covered > 0, code, "the memory is neither a card's nor pinned");
  require(covered == bytes, code, "the range goes on past the end of its allocation");
}

void require_right(const Region& part, int card, bool writes, int code) {
  const bool by_peer = part.kind == Region::Kind::allocated && has_enabled_peer(card, part.home);
  if (by_peer || ((writes ? part.writers : part.readers) >> card & 1U) != 0) return;
  throw Refusal(code, (part.readers >> card & 1U) != 0
                          ? "a write to a read-only mapping"
                          : text("card {} has no access to this memory of {}", card, name_of(part.home)));
}

/// One side of a copy, which may also be pageable memory, or another card's allocation.
std::vector<Region> side_of_copy(const void* address, std::size_t bytes, int card, bool writes) {
  std::vector<Region> parts = parts_of(address, bytes);
  if (parts.empty())
    return {{Region::Kind::pinned, bytes, static_cast<std::byte*>(const_cast<void*>(address)), kHost}};
  require_whole(parts, bytes, cudaErrorInvalidValue);
  for (const Region& part : parts) {
    if (part.kind != Region::Kind::allocated) require_right(part, card, writes, cudaErrorInvalidValue);
  }
  if (std::ranges::any_of(parts, [&](const Region& part) { return part.home != parts.front().home; }))
    ++machine().counts.mixed_copies;
  return parts;
}

void copy(void* to, const void* from, std::size_t bytes, cudaStream_t stream) {
  const int card = catch_up(stream);
  if (bytes == 0) return;
  const std::vector<Region> sources = side_of_copy(from, bytes, card, false);
  const Region target = side_of_copy(to, bytes, card, true).front();
  const std::byte* source = sources.front().contents;
  require(source + bytes <= target.contents || target.contents + bytes <= source, cudaErrorInvalidValue,
          "the two ranges overlap");
  std::memcpy(target.contents, source, bytes);
  ++machine().counts.copies;
  for (const Region& part : sources) {
    const bool passes_the_card = part.home == kHost && target.home == kHost;
    count_moved(part.home, passes_the_card ? card : target.home, part.bytes);
    if (passes_the_card) count_moved(card, kHost, part.bytes);
  }
}

void pin(void* address, std::size_t bytes, bool writable, const std::shared_ptr<void>& memory) {
  current_card();
  auto* contents = static_cast<std::byte*>(address);
  const auto holding = hold({machine().serial++, kHost, static_cast<std::int64_t>(bytes)});
  add_region(address, {memory ? Region::Kind::pinned : Region::Kind::registered,
                       bytes,
                       contents,
                       kHost,
                       {nullptr, [holding, memory](void*) {}},
                       kAllCards,
                       writable ? kAllCards : 0});
}

/// Freeing waits for the card.
void remove(const void* address, Region::Kind kind, int code) {
  wait_for_card(current_card());
  if (address == nullptr) return;
  const std::scoped_lock lock(regions().mutex);
  const auto found = regions().all.find(static_cast<const std::byte*>(address));
  require(found != regions().all.end() && found->second.kind == kind, code,
          "nothing of this kind begins there");
  regions().all.erase(found);
}

}  // namespace

std::shared_ptr<void> hold(const Holding& holding) {
  require(machine().hold(holding), cudaErrorMemoryAllocation, "out of memory");
  return {nullptr, [allocation = holding.allocation](void*) { Machine::current()->release(allocation); }};
}

std::byte* reserve_twice(std::size_t bytes) {
  void* range = ::mmap(nullptr, 2 * bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(range != MAP_FAILED, cudaErrorMemoryAllocation, "out of addresses");
  return static_cast<std::byte*>(range);
}

void add_region(const void* address, Region region) {
  const auto* begin = static_cast<const std::byte*>(address);
  const int code =
      region.kind == Region::Kind::registered ? cudaErrorHostMemoryAlreadyRegistered : cudaErrorInvalidValue;
  const std::scoped_lock lock(regions().mutex);
  const auto after = regions().all.lower_bound(begin + region.bytes);
  require(after == regions().all.begin() || std::prev(after)->first + std::prev(after)->second.bytes <= begin,
          code, "a part of the range is mapped already");
  regions().all.emplace(begin, std::move(region));
}

void edit_regions(const void* address, std::size_t bytes, const std::function<bool(Region&)>& visit) {
  const auto* begin = static_cast<const std::byte*>(address);
  const std::scoped_lock lock(regions().mutex);
  auto& all = regions().all;
  const std::byte* end = begin;
  while (end < begin + bytes && all.contains(end) && all.at(end).kind == Region::Kind::mapped)
    end += all.at(end).bytes;
  require(bytes > 0 && end == begin + bytes, cudaErrorInvalidValue,
          "the range is not made of whole mappings");
  for (auto at = all.find(begin); at != all.end() && at->first < end;)
    at = visit(at->second) ? all.erase(at) : ++at;
}

int home_of(const void* address) {
  const std::vector<Region> parts = parts_of(address, 1);
  return parts.empty() ? -1 : parts.front().home;
}

void count_moved(int from, int to, std::size_t bytes) {
  if (from == to) return;
  const bool direct = from == kHost || to == kHost || machine().peer_access;
  auto& moved = machine().counts.moved;
  moved.at(from).at(direct ? to : kHost) += static_cast<std::int64_t>(bytes);
  if (!direct) moved[kHost].at(to) += static_cast<std::int64_t>(bytes);
}

Kernel::Kernel(std::string name, cudaStream_t stream) : Kernel(std::move(name), catch_up(stream)) {
  ++machine().counts.kernels;
  if (card_ == current_card()) return;
  throw Refusal(
      cudaErrorInvalidResourceHandle,
      text("{} was launched on a stream of card {} while card {} was current", name_, card_, current_card()));
}

void* Kernel::use(const void* address, std::size_t bytes, bool writes) const try {
  if (address == nullptr || bytes == 0) return nullptr;
  const std::vector<Region> parts = parts_of(address, bytes);
  require_whole(parts, bytes, cudaErrorIllegalAddress);
  for (const Region& part : parts) {
    require_right(part, card_, writes, cudaErrorIllegalAddress);
    writes ? count_moved(card_, part.home, part.bytes) : count_moved(part.home, card_, part.bytes);
  }
  return parts.front().contents;
} catch (const Refusal& refusal) {
  throw Refusal(refusal.code, text("illegal memory access in {}: {}", name_, refusal.what()));
}

}  // namespace cards

using namespace cards;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

cudaError_t cudaMalloc(void** address, std::size_t bytes) {
  return runtime(__func__, [&] {
    const int card = current_card();
    *address = nullptr;
    if (bytes == 0) return;
    ++machine().counts.allocations;
    const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
    const std::size_t size = (bytes + page - 1) / page * page;
    const auto holding = hold({machine().serial++, card, static_cast<std::int64_t>(size)});
    std::byte* range = reserve_twice(size);
    const std::shared_ptr<void> memory(range, [holding, size](void* start) { ::munmap(start, 2 * size); });
    require(::mprotect(range + size, size, PROT_READ | PROT_WRITE) == 0, cudaErrorMemoryAllocation,
            "out of memory");
    ::madvise(range + size, size, MADV_HUGEPAGE);
    std::memset(range + size, 0xff, size);  // NaN in every floating type
    add_region(*address = range,
               {Region::Kind::allocated, bytes, range + size, card, memory, 1U << card, 1U << card});
  });
}

cudaError_t cudaFree(void* address) {
  return runtime(__func__, [&] {
    address != nullptr ? remove(address, Region::Kind::allocated, cudaErrorInvalidValue)
                       : void(current_card());
  });
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  return runtime(__func__, [&] { *free = (*total = machine().memory) - machine().used(current_card()); });
}

cudaError_t cudaHostAlloc(void** address, std::size_t bytes, unsigned /*flags*/) {
  return runtime(__func__, [&] {
    const std::size_t size = std::max<std::size_t>(bytes, 1);
    ++machine().counts.allocations;
    *address = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(*address != MAP_FAILED, cudaErrorMemoryAllocation, "out of memory");
    pin(*address, size, true, {*address, [size](void* start) { ::munmap(start, size); }});
  });
}
cudaError_t cudaMallocHost(void** address, std::size_t bytes) { return cudaHostAlloc(address, bytes, 0); }

cudaError_t cudaFreeHost(void* address) {
  return runtime(__func__, [&] { remove(address, Region::Kind::pinned, cudaErrorInvalidValue); });
}

cudaError_t cudaHostRegister(void* address, std::size_t bytes, unsigned flags) {
  return runtime(__func__, [&] {
    require(address != nullptr && bytes > 0, cudaErrorInvalidValue, "the range is empty");
    pin(address, bytes, (flags & cudaHostRegisterReadOnly) == 0, nullptr);
  });
}

cudaError_t cudaHostUnregister(void* address) {
  return runtime(__func__,
                 [&] { remove(address, Region::Kind::registered, cudaErrorHostMemoryNotRegistered); });
}

cudaError_t cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned /*flags*/) {
  return runtime(__func__, [&] {
    require(home_of(on_host) == kHost, cudaErrorInvalidValue, "the memory is not pinned");
    *on_device = on_host;
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  return runtime(__func__, [&] {
    machine();
    const int home = home_of(address);
    *attributes = {};
    attributes->type = home < 0        ? cudaMemoryTypeUnregistered
                       : home == kHost ? cudaMemoryTypeHost
                                       : cudaMemoryTypeDevice;
    attributes->device = home == kHost ? 0 : device_of(home);
    attributes->devicePointer = home >= 0 ? const_cast<void*>(address) : nullptr;
    attributes->hostPointer = home < 0 || home == kHost ? const_cast<void*>(address) : nullptr;
  });
}

// With unified addressing, the pointers tell the direction.
cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return runtime(__func__, [&] { copy(to, from, bytes, stream); });
}

cudaError_t cudaMemcpyPeerAsync(void* to, int /*to_device*/, const void* from, int /*from_device*/,
                                std::size_t bytes, cudaStream_t stream) {
  return runtime(__func__, [&] { copy(to, from, bytes, stream); });
}

cudaError_t cudaMemcpy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind /*kind*/) {
  return runtime(__func__, [&] { ++machine().counts.host_waits, copy(to, from, bytes, nullptr); });
}

cudaError_t cudaMemsetAsync(void* to, int value, std::size_t bytes, cudaStream_t stream) {
  return runtime(__func__, [&] {
    if (void* contents = Kernel("memset", catch_up(stream)).use(to, bytes, true))
      std::memset(contents, value, bytes);
  });
}
cudaError_t cudaMemset(void* to, int value, std::size_t bytes) {
  return cudaMemsetAsync(to, value, bytes, nullptr);
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
