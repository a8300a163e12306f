// A save against writing and flushing the same bytes plainly, in the temporary folder.
#include <fcntl.h>
#include <malloc.h>

#include <fstream>

#include "bench/race.h"
#include "engine/util/clock.h"
#include "engine/util/descriptor.h"
#include "engine/util/text.h"
#include "engine/world/job.h"

namespace {

namespace fs = std::filesystem;
using namespace shardline;

/// Like a save, it replaces an older file, which it then has to free.
void write_plainly(const fs::path& path, const std::string& bytes) {
  const Descriptor file(::open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0600));
  TORCH_CHECK(
      ::write(file.get(), bytes.data(), bytes.size()) == std::ssize(bytes) && ::fsync(file.get()) == 0,
      "cannot write ", path);
}

double status_bytes(const std::string& field) {
  std::ifstream status("/proc/self/status");
  double kilobytes = 0;
  for (std::string word; status >> word && word != field;) {
  }
  status >> kilobytes;
  return 1024 * kilobytes;
}

double extra_resident_bytes(const std::function<void()>& work) {
  ::malloc_trim(0);
  std::ofstream("/proc/self/clear_refs") << "5";  // resets the peak
  const double before = status_bytes("VmRSS:");
  work();
  return status_bytes("VmHWM:") - before;
}

/// The time for which save(wait=false) holds up the slowest rank, as a share of a blocking save's
/// median. The engine's first one also has to fault its memory in, so it is reported apart.
void count_background_stall(benchmark::State& state, Engine& engine, const fs::path& folder) {
  constexpr int kRounds = 7;
  const auto stall = [&](bool wait) {
    world().barrier();
    const double start = seconds_now();
    const PendingSave saving = engine.save(folder, "null", {.wait = wait});
    const double seconds = seconds_now() - start;
    saving.wait();
    return std::ranges::max(world().job()->team.all_gather({"race", 600}, seconds));
  };
  const double first = stall(false);
  std::vector<double> blocking;
  std::vector<double> background;
  for (int round = 0; round < kRounds; ++round) {
    blocking.push_back(stall(true));
    background.push_back(stall(false));
  }
  std::ranges::sort(blocking);
  std::ranges::sort(background);
  state.counters["background_stall_share"] = background[kRounds / 2] / blocking[kRounds / 2];
  state.counters["first_background_stall_share"] = first / blocking[kRounds / 2];
}

void checkpoint(benchmark::State& state) {
  constexpr std::int64_t kBucket = 4 << 20;
  const fs::path folder =
      fs::temp_directory_path() /
      ("shardline-bench-" + world().job()->team.all_gather({"race", 600}, random_token()).front());
  Trainer small(std::make_shared<Stack>(4, 1024), 1, {.bucket_bytes = kBucket});
  Trainer large(std::make_shared<Stack>(40, 1024), 1, {.bucket_bytes = kBucket});
  for (Trainer* trainer : {&small, &large}) trainer->steps();
  const std::string bytes(std::size_t{40} * 1024 * 1024 * 12 / world().size(), 'x');
  auto ms = race(state, {{"small", [&] { small.engine.save(folder / "small"); }},
                         {"large", [&] { large.engine.save(folder / "large"); }},
                         {"plain", [&] { write_plainly(folder / std::to_string(world().rank()), bytes); }},
                         {"load", [&] { large.engine.load(folder / "large"); }}});
  state.counters["share_of_plain_speed"] = ms["plain"] / ms["large"];
  state.counters["ten_times_the_size"] = ms["large"] / ms["small"];
  state.counters["extra_buckets_to_save"] =
      extra_resident_bytes([&] { large.engine.save(folder / "large"); }) / kBucket;
  state.counters["extra_buckets_to_load"] =
      extra_resident_bytes([&] { large.engine.load(folder / "large"); }) / kBucket;
  count_background_stall(state, large.engine, folder / "large");
  world().run_once([&] { fs::remove_all(folder); });
}
RACE(checkpoint, 7);

}  // namespace
