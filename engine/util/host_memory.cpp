#include "engine/util/host_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "engine/util/text.h"

namespace shardline {

std::int64_t available_host_memory() {
  std::int64_t least = INT64_MAX;
  std::int64_t number = 0;
  std::ifstream table("/proc/meminfo");
  for (std::string word; table >> word;) {
    if (word == "MemAvailable:" && table >> number) least = number * 1024;
  }
  // Each line is "number:controllers:path". Version 2 of control groups names no controller.
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::vector<std::string> fields = split_at(line, ':');
    if (fields.size() != 3 || (!fields[1].empty() && fields[1] != "memory")) continue;
    std::filesystem::path folder = "/sys/fs/cgroup/" + fields[1];
    for (const std::filesystem::path& part : std::filesystem::path(fields[2])) {
      folder /= part.relative_path();
      if (std::ifstream(folder / (fields[1].empty() ? "memory.max" : "memory.limit_in_bytes")) >> number)
        least = std::min(least, number);
    }
  }
  return least;
}

void fault_in(void* memory, std::int64_t bytes) {
  constexpr int kPopulateWrite = 23;  // since Linux 5.14. Earlier ones refuse it, which does no harm.
  const auto before = reinterpret_cast<std::uintptr_t>(memory) % static_cast<std::uintptr_t>(::getpagesize());
  ::madvise(static_cast<char*>(memory) - before, bytes + before, kPopulateWrite);
}

}  // namespace shardline
