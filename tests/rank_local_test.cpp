// Layers that are each rank's own.
#include "engine/checkpoint/stored.h"
#include "tests/support/everywhere.h"
#include "tests/support/warnings.h"

namespace {

using shardline::CheckpointError;
using shardline::Offload;
using shardline::Precision;
using shardline::World;

/// The second layer, a frozen weight and a buffer have values of the rank's own.
std::shared_ptr<Net> personal(int rank) {
  auto net = std::make_shared<Net>(3);
  torch::manual_seed(100 + rank);
  for (const char* name : {"w1", "b1"}) (*net)[name].detach().normal_(0, 0.3);
  net->register_parameter("style", torch::randn({5}), false);
  net->register_buffer("visits", torch::randn({3}));
  return net;
}

class RankLocal : public Everywhere {
 protected:
  RankLocal() {
    loop.options = small_buckets(loop.options);
    loop.options.bucket_bytes = 256;  // so that a local weight spans buckets
    loop.options.rank_local = {"w1", "b1", "style", "visits"};
  }

  [[nodiscard]] NetEngine wrap_personal(const std::shared_ptr<Net>& net, const World& world) const {
    std::vector<Tensor> trained = net->parameters();
    trained.pop_back();
    return {net, adamw(trained), world, loop.options};
  }

  Scratch scratch;
};
RUN_EVERYWHERE(RankLocal, On::native, On::sim);

TEST_P(RankLocal, TrainsOnItsOwnRanksGradientUnderOneNorm) {
  constexpr int kRanks = 3;
  loop.options.max_grad_norm = 0.1;
  run(
      [&](const World& world) {
        for (const Offload offload : {Offload::none, Offload::all}) {
          loop.options.offload = offload;
          std::vector<std::shared_ptr<Net>> plain;
          std::vector<Tensor> all;
          for (int rank = 0; rank < kRanks; ++rank) {
            const Net& net = *plain.emplace_back(personal(rank));
            all.insert(all.end(), {net["w1"], net["b1"]});
          }
          for (const char* name : {"w0", "b0", "w2", "b2"}) all.push_back((*plain[0])[name]);
          auto optimizer = adamw(all);
          const auto net = personal(world.rank());
          NetEngine engine = wrap_personal(net, world);
          for (int step = 0; step < 3; ++step) {
            optimizer.zero_grad();
            for (int micro = 0; micro < 2; ++micro) {
              engine.backward(engine.forward(batch({world.rank(), step, micro})), {.last = step > 0});
              for (int rank = 0; rank < kRanks; ++rank) {
                const Tensor hidden = plain[rank]->layer(1, plain[0]->layer(0, batch({rank, step, micro})));
                loss_of(plain[0]->layer(2, hidden)).backward();
              }
            }
            for (const Tensor& shared : std::span(all).last(4)) shared.mutable_grad().div_(kRanks);
            for (const Tensor& each : {(*net)["visits"], (*plain[world.rank()])["visits"]}) each.add_(1);
            for (const Tensor& each : {(*net)["w1"], (*plain[world.rank()])["w1"]})
              EXPECT_TRUE(each.grad().cpu().allclose((*plain[world.rank()])["w1"].grad(), 1e-4, 1e-6));
            EXPECT_NEAR(engine.step().grad_norm(), torch::nn::utils::clip_grad_norm_(all, 0.1), 1e-5);
            optimizer.step();
          }
          auto expected = weights_of(*plain[world.rank()]);
          for (const char* name : {"w0", "b0", "w2", "b2"}) expected[name] = (*plain[0])[name];
          expect_close(weights_of(*net), expected, 2e-5);
        }
      },
      kRanks);
}

TEST_P(RankLocal, ResumesBitForBitOnItsOwnRankAndNowhereElse) {
  loop.options.precision = Precision::bf16;
  loop.options.offload = Offload::all;
  loop.options.overlap = shardline::Overlap::full;
  run([&](const World& world) {
    NetEngine engine = wrap_personal(personal(world.rank()), world);
    train(engine, world.rank(), 0, 2);
    const auto saving = engine.save(scratch / "saved", "null", {.wait = false});
    train(engine, world.rank(), 2, 4);
    saving.wait();
    const auto net = personal(7);
    NetEngine resumed = wrap_personal(net, world);
    resumed.load(scratch / "saved");
    train(resumed, world.rank(), 2, 4);
    expect_close(resumed.master_weights(), engine.master_weights(), 0);
    EXPECT_TRUE(weights_of(*net)["visits"].equal((*personal(world.rank()))["visits"]));
    shardline::StoredCheckpoint stored = shardline::StoredCheckpoint::open(scratch / "saved");
    stored.verify_all();
    EXPECT_EQ(stored.manifest().version, 3);

    const Warnings warnings;
    resumed.export_weights(scratch / "model.safetensors");
    EXPECT_EQ(warnings.count("rank 0's copy"), world.rank() == 0 ? 1 : 0);
    for (const char* source : {"model.safetensors", "saved"}) {
      const auto plain = personal(7);
      shardline::load_weights(*plain, scratch / source);
      EXPECT_TRUE((*plain)["visits"].equal((*personal(0))["visits"]));
    }

    loop.options.rank_local = {"w1", "style", "visits"};
    expect_error<CheckpointError>([&] { wrap_personal(personal(0), world).load(scratch / "saved"); },
                                  {"own b1", "rank_local"});
    loop.options.rank_local = {"w9"};
    expect_error<std::invalid_argument>([&] { std::ignore = wrap_personal(personal(0), world); },
                                        {"rank_local", "w9"});
    loop.options.rank_local = {"w1"};
    const auto tied = std::make_shared<Net>();
    tied->register_parameter("twin", (*tied)["w1"]);
    expect_error<std::invalid_argument>([&] { std::ignore = wrap_personal(tied, world); },
                                        {"w1 and twin are tied"});
  });
  run(
      [&](const World& world) {
        expect_error<CheckpointError>([&] { wrap_personal(personal(0), world).load(scratch / "saved"); },
                                      {"w1", "each of 2 ranks", "has 1"});
      },
      1);
}

}  // namespace
