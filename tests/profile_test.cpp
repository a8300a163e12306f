#include <nlohmann/json.hpp>

#include "engine/profile/recording.h"
#include "tests/support/everywhere.h"

namespace {

using shardline::Recording;
using shardline::Summary;
using shardline::World;
using enum shardline::SpanKind;

/// One step of 100 ms. Rank 1 begins its first reduce 10 ms late, and waits less.
Recording made_up() {
  Recording recording;
  recording.buckets = {{"first", 1000}, {"</td><script>\"\xff", 1000}};
  recording.ranks = {{{step, 0, 100},
                      {forward, 5, 25},
                      {backward, 25, 65},
                      {reduce_scatter, 30, 50, 1, 500},
                      {wait, 45, 50},
                      {reduce_scatter, 60, 75, 0, 500},
                      {wait, 65, 75},
                      {update, 75, 80},
                      {all_gather, 80, 95, 0, 1000},
                      {wait, 80, 90}},
                     {{step, 0, 100},
                      {backward, 25, 70},
                      {reduce_scatter, 40, 50, 1, 500},
                      {reduce_scatter, 60, 75, 0, 500},
                      {all_gather, 80, 95, 0, 1000},
                      {wait, 80, 90}}};
  return recording;
}

TEST(Summary, AddsUpMadeUpSpans) {
  const Summary s = summarize(made_up());
  EXPECT_DOUBLE_EQ(s.step_ms, 100);
  EXPECT_DOUBLE_EQ(s.compute_ms, 20 + 35 + 5);
  EXPECT_DOUBLE_EQ(s.communication_ms, 50);
  EXPECT_DOUBLE_EQ(s.exposed_ms, 25);
  EXPECT_DOUBLE_EQ(s.overlap, (15 + 5) / 50.0);  // from 90 to 95 nothing waits, but nothing computes either
  EXPECT_DOUBLE_EQ(s.reduce_overlap, 20 / 35.0);
  EXPECT_DOUBLE_EQ(s.wire_ms, 40);
  EXPECT_DOUBLE_EQ(s.peer_wait_ms, 10);
  EXPECT_DOUBLE_EQ(s.bandwidth, 2000 / 0.040);
  EXPECT_EQ(s.slowest_rank, 1);
  EXPECT_DOUBLE_EQ(s.buckets[0].exposed_ms, 20);
  EXPECT_DOUBLE_EQ(s.buckets[1].exposed_ms, 5);
  EXPECT_NE(s.table().find("overlap=\"full\""), std::string::npos);
  EXPECT_NE(s.table().find("bucket_bytes"), std::string::npos);
}

TEST(Summary, AGatherThatOutlastsTheProfileIsNeitherHiddenNorExposed) {
  Recording recording;
  recording.ranks = {{{step, 0, 100}, {update, 80, 100}, {wait, 85, 90}, {all_gather, 80, 150}}};
  EXPECT_DOUBLE_EQ(summarize(recording).overlap, 15 / 20.0);
}

TEST(Summary, SaysHowManyMoreTokensWouldHideOrOutweighTheCopies) {
  Recording recording;
  recording.options.offload = shardline::Offload::all;
  recording.ranks = {{{step, 0, 100},
                      {forward, 0, 25},
                      {upload, 0, 20},
                      {wait, 0, 20},
                      {backward, 25, 50},
                      {upload, 25, 45},
                      {wait, 25, 36},
                      {update, 50, 51},
                      {download, 51, 100},
                      {wait, 51, 100}}};
  const std::string table = summarize(recording).table();
  EXPECT_NE(table.find("about 3.0 times the tokens"), std::string::npos) << table;
  EXPECT_NE(table.find("With 8.6 times the micro-batches"), std::string::npos) << table;
}

TEST(Reports, KeepParameterNamesAsText) {
  const std::string page = page_html(made_up());
  EXPECT_EQ(page.find("<script"), std::string::npos);
  EXPECT_NE(page.find("&#60;script&#62;"), std::string::npos);
  const auto events = nlohmann::json::parse(trace_json(made_up())).at("traceEvents");
  const auto reduce =
      std::ranges::find_if(events, [](const auto& event) { return event.at("name") == "reduce_scatter 1"; });
  ASSERT_NE(reduce, events.end());
  EXPECT_EQ(reduce->at("ts"), 30'000);
  EXPECT_EQ(reduce->at("dur"), 20'000);
  EXPECT_EQ(reduce->at("args").at("parameters"), "</td><script>\"\xEF\xBF\xBD");
}

class Profiling : public Everywhere {};
RUN_EVERYWHERE(Profiling, On::native, On::sim);

TEST_P(Profiling, RecordsAllRanksAndHidesNothingWithoutOverlap) {
  const Scratch scratch;
  run([&](const World& world) {
    loop.options.overlap = shardline::Overlap::none;
    NetEngine engine = wrap(std::make_shared<Net>(), world, loop.options);
    const shardline::Profile profile = engine.profile([&] { train(engine, world.rank(), 0, 3); });
    const Summary summary = profile.summary();
    EXPECT_EQ(summary.steps, 3);
    EXPECT_GT(summary.communication_ms, 0);
    EXPECT_LT(summary.overlap, 0.02);
    EXPECT_LE(summary.compute_ms + summary.exposed_ms, summary.step_ms * 1.001);
    if (world.rank() == 0) return;
    profile.write_trace(scratch / "trace.json");
    std::set<std::pair<int, std::string>> seen;
    const auto trace = nlohmann::json::parse(read_file(scratch / "trace.json"));
    for (const auto& event : trace.at("traceEvents")) seen.emplace(event.at("pid"), event.value("cat", ""));
    for (const char* kind : {"forward", "backward", "update", "wait", "reduce_scatter",
                             loop.options.stage == 3 ? "fence" : "all_gather"}) {
      EXPECT_TRUE(seen.contains({0, kind}) && seen.contains({1, kind})) << kind;
    }
  });
}

TEST(Profile, OnOneRankAloneEndsAndALongOneIsBounded) {
  on_ranks(2, On::gloo, [](const World& world) {
    NetEngine engine = wrap(std::make_shared<Net>(), world);
    if (world.rank() == 0) return train(engine, 0, 0, 2);
    EXPECT_NE(
        engine.profile([&] { train(engine, 1, 0, 2); }).summary().table().find("1 of 2 ranks sent no spans"),
        std::string::npos);
  });
  on_ranks(1, On::gloo, [](const World& world) {
    NetEngine engine = wrap(std::make_shared<Net>(), world, {.bucket_bytes = 32});
    const Summary summary = engine.profile([&] { train(engine, 0, 0, 400); }).summary();
    EXPECT_GT(summary.steps, 50);
    EXPECT_LT(summary.steps, 400);
  });
}

}  // namespace
