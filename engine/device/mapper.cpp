#include "engine/device/mapper.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <cstring>
#include <system_error>

#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {
namespace {

std::int64_t page_bytes() { return ::sysconf(_SC_PAGESIZE); }

Error memory_error(std::string_view action, std::int64_t bytes) {
  const std::string cause = std::generic_category().message(errno);
  return Error(
      text("cannot {} {} of host memory: {}", action, bytes_text(static_cast<double>(bytes)), cause));
}

class HostMapper final : public Mapper {
 public:
  [[nodiscard]] std::int64_t granularity() const override { return page_bytes(); }

  Descriptor create(std::int64_t bytes) override {
    Descriptor file(::memfd_create("shardline", MFD_CLOEXEC));
    // Reserving the pages now turns a shortage into an error, instead of a bus error later.
    while (!file || ::fallocate(file.get(), 0, 0, bytes) != 0) {
      if (errno != EINTR) throw memory_error("reserve", bytes);
    }
    return file;
  }

  View map(const std::vector<Piece>& pieces, Access access) override {
    std::int64_t bytes = 0;
    for (const Piece& piece : pieces) bytes += piece.bytes;
    void* range = ::mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (range == MAP_FAILED) throw memory_error("map", bytes);
    View view = View::over(range, bytes, c10::kCPU,
                           std::shared_ptr<void>(range, [bytes](void* start) { ::munmap(start, bytes); }));
    const int protection = access == Access::read_only ? PROT_READ : PROT_READ | PROT_WRITE;
    // On Linux a private mapping shows others' writes, for as long as it has no copy of the page.
    const int sharing = access == Access::copy_on_write ? MAP_PRIVATE | MAP_NORESERVE : MAP_SHARED;
    std::byte* next = view.data;
    for (const Piece& piece : pieces) {
      if (::mmap(next, piece.bytes, protection, sharing | MAP_FIXED, piece.handle.get(), 0) == MAP_FAILED)
        throw memory_error("map", bytes);
      next += piece.bytes;
    }
    return view;
  }

  void copy(const View& to, const View& from) override { std::memcpy(to.data, from.data, from.bytes()); }
};

}  // namespace

View Mapper::allocate(std::int64_t bytes) {
  std::vector<Piece> one;
  const std::int64_t size = rounded_up(std::max<std::int64_t>(bytes, 1));
  one.push_back({create(size), size});
  return map(one, Access::read_write).part(0, bytes);
}

std::unique_ptr<Mapper> host_mapper() { return std::make_unique<HostMapper>(); }

bool has_private_pages(const View& mapping) {
  // Each page has a word in this file. See the kernel's Documentation/admin-guide/mm/pagemap.rst.
  constexpr std::uint64_t kPresentOrSwapped = std::uint64_t{3} << 62;
  constexpr std::uint64_t kOfAFile = std::uint64_t{1} << 61;
  const Descriptor table(::open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
  std::vector<std::uint64_t> pages(mapping.bytes() / page_bytes());
  const auto bytes = static_cast<ssize_t>(pages.size() * sizeof(std::uint64_t));
  const auto first = static_cast<off_t>(reinterpret_cast<std::uintptr_t>(mapping.data) / page_bytes());
  return ::pread(table.get(), pages.data(), bytes, first * off_t{sizeof(std::uint64_t)}) != bytes ||
         std::ranges::any_of(pages, [](std::uint64_t page) {
           return (page & kPresentOrSwapped) != 0 && (page & kOfAFile) == 0;
         });
}

void drop_private_pages(const View& mapping) {
  if (::madvise(mapping.data, mapping.bytes(), MADV_DONTNEED) != 0)
    throw memory_error("release", mapping.bytes());
}

}  // namespace shardline
