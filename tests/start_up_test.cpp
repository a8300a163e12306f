// Who reads the files of `weights`, and the progress line.
#include <pty.h>

#include <fstream>

#include "engine/util/files.h"
#include "engine/util/progress_line.h"
#include "tests/support/loop.h"

namespace {

namespace fs = std::filesystem;
using shardline::Options;
using shardline::Precision;
using shardline::World;

constexpr std::int64_t kFileWidth = 130;
constexpr int kFileLayers = 12;
constexpr double kFileBytes = kFileLayers * kFileWidth * (kFileWidth + 1) * 4;

std::shared_ptr<Net> seeded_net(std::uint64_t seed) {
  return std::make_shared<Net>(kFileLayers, seed, kFileWidth);
}

double bytes_read_by(const std::function<void()>& work) {
  const auto so_far = [] {
    std::string label;
    double bytes = 0;
    std::ifstream("/proc/thread-self/io") >> label >> bytes;
    return bytes;
  };
  const double before = so_far();
  work();
  return so_far() - before;
}

/// The master weights of a net whose first `frozen` layers are frozen.
std::map<std::string, Tensor> wrapped_weights(const std::shared_ptr<Net>& net, const World& world,
                                              const Options& options, int frozen) {
  for (int layer = 0; layer < frozen; ++layer) (*net)["w" + std::to_string(layer)].set_requires_grad(false);
  std::vector<Tensor> trained = net->parameters();
  std::erase_if(trained, [](const Tensor& each) { return !each.requires_grad(); });
  return NetEngine(net, adamw(trained), world, options).master_weights();
}

TEST(StartUp, EachRankReadsItsOwnPartAndGetsWhatRankZeroWouldSend) {
  const Scratch scratch;
  for (const On on : {On::native, On::sim}) {
    on_ranks(3, on, [&](const World& world) {
      wrap(seeded_net(1), world).export_weights(scratch / "model.safetensors");
      for (Options options :
           {Options{.stage = 2, .precision = Precision::bf16},
            {.stage = 3},
            {.stage = 3, .precision = Precision::bf16, .offload = shardline::Offload::all},
            {.stage = 2, .quantize = shardline::Quantize::nf4},
            {.stage = 3, .precision = Precision::bf16, .quantize = shardline::Quantize::nf4}}) {
        options.bucket_bytes = 40'000;
        const auto expected = wrapped_weights(seeded_net(1), world, options, 6);
        options.weights = scratch / "model.safetensors";
        const double bytes = bytes_read_by(
            [&] { expect_close(wrapped_weights(seeded_net(2), world, options, 6), expected, 0); });
        EXPECT_NEAR(bytes / kFileBytes, options.stage == 3 ? 1.0 / 3 : 1, 0.1);
      }
    });
  }
}

TEST(StartUp, ARankThatHasAnotherFileOrNoneInThatPlaceGetsRankZerosValues) {
  const Scratch scratch;
  on_ranks(3, On::gloo, [&](const World& world) {
    for (const int rank : {0, 1})
      wrap(seeded_net(rank), world).export_weights(scratch / std::to_string(rank) / "model.safetensors");
    fs::current_path(world.rank() < 2 ? scratch / std::to_string(world.rank()) : scratch / "");
    for (const int stage : {2, 3}) {
      const Options options{.stage = stage, .weights = "/proc/self/cwd/model.safetensors"};
      const double bytes = bytes_read_by([&] {
        expect_close(wrapped_weights(seeded_net(2), world, options, 6), weights_of(*seeded_net(0)), 0);
      });
      EXPECT_NEAR(bytes / kFileBytes, world.rank() == 0 ? 1 : 0, 0.1);
    }
  });
}

TEST(ProgressLine, ShowsOnATerminalAloneAndOnlyOnceTheWorkIsLong) {
  const Scratch scratch;
  write_file(scratch / "file", std::string(4000, 'x'));
  const auto shown = [&](bool on_terminal, double quiet_seconds) {
    std::array<int, 2> ends{};
    EXPECT_EQ(on_terminal ? ::openpty(ends.data(), &ends[1], nullptr, nullptr, nullptr) : ::pipe(ends.data()),
              0);
    const shardline::Descriptor reader(ends[0]);
    {
      const shardline::Descriptor writer(ends[1]);
      const shardline::ProgressLine line(true, "reading", 4000, writer.get(), quiet_seconds);
      static_cast<void>(shardline::File::open(scratch / "file").read(0, 1000));
    }
    std::string all;
    for (char next = 0; ::read(reader.get(), &next, 1) == 1;) all += next;
    return all;
  };
  const std::string line = shown(true, 0);
  EXPECT_TRUE(line.starts_with("\rshardline: reading: 1.0 kB of 4.0 kB (25 %)") && line.ends_with('\n'))
      << line;
  EXPECT_EQ(shown(true, 3600), "");
  EXPECT_EQ(shown(false, 0), "");
}

}  // namespace
