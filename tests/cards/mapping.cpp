// The driver's virtual memory management. An allocation is an anonymous file, so exporting it is real.
#include <cuda.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cstring>
#include <map>

#include "engine/util/descriptor.h"
#include "tests/cards/driver.h"

namespace cards {
namespace {

using shardline::Descriptor;

constexpr std::size_t kGranularity = 2 << 20;

/// Follows the contents in an allocation's file.
struct Trailer {
  int home;
  bool shareable;
};

struct Allocation {
  Descriptor file;
  Trailer trailer;
  Holding account;
  std::shared_ptr<void> holding;
};

struct Reservation {
  std::size_t bytes;
  std::byte* start;  ///< Of the whole of its addresses, which leave room for aligning.
  std::size_t span;
  std::size_t mapped = 0;
};

struct Mappings {
  std::mutex mutex;
  std::map<CUmemGenericAllocationHandle, Allocation> allocations;
  std::map<CUdeviceptr, Reservation> reservations;
};

CUresult driver(const char* call, const std::function<void(Mappings&)>& body) {
  static auto* const all = new Mappings;
  return CUresult(answer(call, [&] {
    machine();
    const std::scoped_lock lock(all->mutex);
    body(*all);
  }));
}

// NOLINTNEXTLINE(performance-no-int-to-ptr): the driver's addresses are integers
std::byte* pointer(CUdeviceptr address) { return reinterpret_cast<std::byte*>(address); }

void require_aligned(std::size_t number, const char* reason) {
  require(number % kGranularity == 0, cudaErrorInvalidValue, reason);
}

int home_at(const CUmemLocation& location) {
  if (location.type == CU_MEM_LOCATION_TYPE_DEVICE) return card_of(location.id);
  if (location.type == CU_MEM_LOCATION_TYPE_HOST) return kHost;
  require(location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA && location.id == 0, cudaErrorInvalidValue,
          "no such location");
  require(machine().host_allocations, cudaErrorNotSupported, "the system has no NUMA support");
  return kHost;
}

Allocation& allocation_of(Mappings& all, CUmemGenericAllocationHandle handle) {
  require(all.allocations.contains(handle), cudaErrorInvalidValue, "no such allocation");
  return all.allocations.at(handle);
}

Reservation& reservation_of(Mappings& all, CUdeviceptr address, std::size_t bytes) {
  auto found = all.reservations.upper_bound(address);
  require(found != all.reservations.begin(), cudaErrorInvalidValue, "the range is not reserved");
  --found;
  require(address + bytes <= found->first + found->second.bytes, cudaErrorInvalidValue,
          "the range is not reserved");
  return found->second;
}

CUmemGenericAllocationHandle take_in(Mappings& all, Descriptor file) {
  struct stat status{};
  Trailer trailer{};
  const bool read = ::fstat(file.get(), &status) == 0 && status.st_size % kGranularity == sizeof trailer &&
                    ::pread(file.get(), &trailer, sizeof trailer, status.st_size - off_t{sizeof trailer}) > 0;
  require(read, cudaErrorInvalidValue, "the descriptor is of no allocation");
  require(trailer.home == kHost || device_of(trailer.home) >= 0, cudaErrorInvalidDevice,
          "the memory is on a card that this process does not see");
  const Holding account{status.st_ino, trailer.home, status.st_size - off_t{sizeof trailer}};
  return all.allocations
      .emplace(machine().serial++, Allocation{std::move(file), trailer, account, hold(account)})
      .first->first;
}

}  // namespace
}  // namespace cards

using namespace cards;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuMemGetAllocationGranularity(std::size_t* bytes, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags /*option*/) {
  return driver(__func__, [&](Mappings&) { home_at(properties->location), *bytes = kGranularity; });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, std::size_t bytes,
                     const CUmemAllocationProp* properties, unsigned long long flags) {
  return driver(__func__, [&](Mappings& all) {
    require(bytes > 0 && flags == 0 && properties->type == CU_MEM_ALLOCATION_TYPE_PINNED,
            cudaErrorInvalidValue, "invalid argument");
    require_aligned(bytes, "the size is no multiple of the granularity");
    const Trailer trailer{home_at(properties->location),
                          (properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) != 0};
    require(!trailer.shareable || properties->location.type != CU_MEM_LOCATION_TYPE_HOST,
            cudaErrorInvalidValue, "host memory without a NUMA node cannot be shared");
    Descriptor made(::memfd_create("stand-in card", MFD_CLOEXEC));
    const int file = made.get();
    require(::pwrite(file, &trailer, sizeof trailer, static_cast<off_t>(bytes)) > 0,
            cudaErrorMemoryAllocation, "out of memory");
    *handle = take_in(all, std::move(made));
    static const auto* const nans = new std::vector<char>(kGranularity, -1);
    for (std::size_t at = 0; at < bytes; at += kGranularity)
      require(::write(file, nans->data(), kGranularity) > 0, cudaErrorMemoryAllocation, "out of memory");
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return driver(__func__, [&](Mappings& all) { allocation_of(all, handle), all.allocations.erase(handle); });
}

CUresult cuMemExportToShareableHandle(void* descriptor, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long /*flags*/) {
  return driver(__func__, [&](Mappings& all) {
    const Allocation& allocation = allocation_of(all, handle);
    require(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && allocation.trailer.shareable,
            cudaErrorInvalidValue, "the allocation was not made for this kind of handle");
    Holding account = allocation.account;
    account.descriptor = *static_cast<int*>(descriptor) = ::fcntl(allocation.file.get(), F_DUPFD_CLOEXEC, 0);
    require(account.descriptor >= 0 && machine().hold(account), cudaErrorMemoryAllocation,
            "out of descriptors");
  });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* descriptor,
                                        CUmemAllocationHandleType type) {
  return driver(__func__, [&](Mappings& all) {
    require(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, cudaErrorNotSupported,
            "no such kind of handle");
    const auto file = static_cast<int>(reinterpret_cast<std::uintptr_t>(descriptor));
    *handle = take_in(all, Descriptor(::fcntl(file, F_DUPFD_CLOEXEC, 0)));
  });
}

CUresult cuMemAddressReserve(CUdeviceptr* address, std::size_t bytes, std::size_t alignment,
                             CUdeviceptr /*hint*/, unsigned long long flags) {
  return driver(__func__, [&](Mappings& all) {
    require(
        bytes > 0 && bytes % ::sysconf(_SC_PAGESIZE) == 0 && (alignment & (alignment - 1)) == 0 && flags == 0,
        cudaErrorInvalidValue, "the size is not of whole pages, or the alignment is no power of two");
    alignment = std::max(alignment, kGranularity);
    std::byte* start = reserve_twice(bytes + alignment);
    *address = (reinterpret_cast<CUdeviceptr>(start) + alignment - 1) / alignment * alignment;
    all.reservations[*address] = {bytes, start, 2 * (bytes + alignment)};
  });
}

CUresult cuMemAddressFree(CUdeviceptr address, std::size_t bytes) {
  return driver(__func__, [&](Mappings& all) {
    const Reservation range = reservation_of(all, address, bytes);
    require(range.bytes == bytes && range.mapped == 0, cudaErrorInvalidValue,
            "the range is a part, or still mapped");
    ::munmap(range.start, range.span);
    all.reservations.erase(address);
  });
}

CUresult cuMemMap(CUdeviceptr address, std::size_t bytes, std::size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  return driver(__func__, [&](Mappings& all) {
    const Allocation& allocation = allocation_of(all, handle);
    require_aligned(address | bytes, "the address or the size is no multiple of the granularity");
    require(offset == 0 && flags == 0 && bytes > 0 && std::cmp_less_equal(bytes, allocation.account.bytes),
            cudaErrorInvalidValue, "the offset is not zero, or the size is not within the allocation's");
    Reservation& range = reservation_of(all, address, bytes);
    std::byte* contents = pointer(address) + range.bytes;
    add_region(pointer(address),
               {Region::Kind::mapped, bytes, contents, allocation.trailer.home, allocation.holding});
    range.mapped += bytes;
    require(::mmap(contents, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, allocation.file.get(),
                   0) != MAP_FAILED,
            cudaErrorMemoryAllocation, "out of mappings");
  });
}

CUresult cuMemUnmap(CUdeviceptr address, std::size_t bytes) {
  return driver(__func__, [&](Mappings& all) {
    Reservation& range = reservation_of(all, address, bytes);
    edit_regions(pointer(address), bytes, [](Region& region) {
      return ::mmap(region.contents, region.bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1,
                    0) != MAP_FAILED;
    });
    range.mapped -= bytes;
  });
}

CUresult cuMemSetAccess(CUdeviceptr address, std::size_t bytes, const CUmemAccessDesc* rights,
                        std::size_t count) {
  return driver(__func__, [&](Mappings&) {
    for (const CUmemAccessDesc& right : std::span(rights, count)) {
      if (right.location.type !=
          CU_MEM_LOCATION_TYPE_DEVICE) {  // allowed, but the host still cannot touch it
        edit_regions(pointer(address), bytes, [](const Region& region) {
          return require(region.home == kHost, cudaErrorInvalidValue, "the CPU cannot map a card's memory"),
                 false;
        });
        continue;
      }
      const int card = card_of(right.location.id);
      const auto set = [card](std::uint32_t& cards, bool may) {
        cards = may ? cards | 1U << card : cards & ~(1U << card);
      };
      edit_regions(pointer(address), bytes, [&](Region& region) {
        if (region.home != card && region.home != kHost && !machine().peer_access)
          throw Refusal(cudaErrorInvalidDevice,
                        text("card {} has no peer access to card {}", card, region.home));
        set(region.readers, right.flags != CU_MEM_ACCESS_FLAGS_PROT_NONE);
        set(region.writers, right.flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
        return false;
      });
    }
  });
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
