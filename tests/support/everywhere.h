#pragma once

#include "tests/support/loop.h"

/// A suite that runs for every stage on every back end.
class Everywhere : public testing::TestWithParam<std::tuple<On, int>> {
 protected:
  Everywhere() { loop.options.stage = std::get<1>(GetParam()); }

  void run(const std::function<void(const shardline::World&)>& body, int ranks = 2,
           const std::set<int>& doomed = {}) const {
    on_ranks(ranks, std::get<0>(GetParam()), body, doomed);
  }
  void expect_match(int ranks = 2) const {
    run([&](const shardline::World& world) { loop.expect_matches_one_process(world); }, ranks);
  }
  /// A model of four layers with `body` as its forward.
  void use_body(const Net::Body& body, const std::function<void(Net&)>& prepare = [](Net&) {}) {
    loop.model = [=] {
      auto net = std::make_shared<Net>();
      if (body) net->body = body;
      prepare(*net);
      return net;
    };
  }

  Loop loop;
};

inline std::string name_of_case(const testing::TestParamInfo<Everywhere::ParamType>& info) {
  return name_of(std::get<0>(info.param)) + "_stage" + std::to_string(std::get<1>(info.param));
}

#define RUN_EVERYWHERE(Suite, ...) \
  INSTANTIATE_TEST_SUITE_P(        \
      , Suite, testing::Combine(testing::Values(__VA_ARGS__), testing::Values(1, 2, 3)), name_of_case)
