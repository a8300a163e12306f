// LibTorch's optimizers: alone and as a list, and their state as users save and extend it.
#include "tests/support/everywhere.h"

namespace {

namespace optim = torch::optim;
using shardline::World;

using Make = std::function<std::unique_ptr<Optimizer>(const std::vector<Tensor>&)>;

template <class Class, class Options>
Make maker(const Options& options) {
  return [options](const std::vector<Tensor>& parameters) {
    return std::make_unique<Class>(parameters, options);
  };
}

/// Each class, with the rule that it gets.
std::vector<std::pair<Make, std::string>> every_class() {
  return {
      {maker<optim::AdamW>(optim::AdamWOptions(1e-2).eps(1e-2)), "fused"},
      {maker<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9)), "fused"},
      {maker<optim::AdamW>(optim::AdamWOptions(1e-2).eps(1e-2).betas({0.9, 0.5}).amsgrad(true)), "by slice"},
      {maker<optim::RMSprop>(optim::RMSpropOptions(1e-2).eps(1e-2).momentum(0.5).centered(true)), "by slice"},
      {maker<optim::Adagrad>(optim::AdagradOptions(0.1).initial_accumulator_value(0.1).lr_decay(0.1)),
       "by slice"}};
}

std::vector<Tensor> named(const Net& net, char kind) {
  std::vector<Tensor> chosen;
  for (const auto& item : net.named_parameters()) {
    if (item.key().starts_with(kind)) chosen.push_back(item.value());
  }
  return chosen;
}

/// All ranks' gradients in one process, in place of any that the model had.
void plain_backward(Net& net, int ranks, int step) {
  net.zero_grad();
  for (int rank = 0; rank < ranks; ++rank) (net.forward(batch({rank, step})) / ranks).backward();
}

class AnyOptimizer : public Everywhere {};
RUN_EVERYWHERE(AnyOptimizer, On::native, On::sim);

TEST_P(AnyOptimizer, EveryClassClippedAndWeightedMatchesOneProcess) {
  loop.options.max_grad_norm = 0.3;
  loop.weighted = true;
  loop.rows = [](const At& at) { return 1 + at.rank; };
  run(
      [&](const World& world) {
        for (const auto& [make, rule] : every_class()) {
          loop.optimizer = [&make = make](Net& net) { return make(net.parameters()); };
          loop.expect_matches_one_process(world);
        }
      },
      3);
}

TEST_P(AnyOptimizer, EveryClassMatchesOneProcessUnderARuleThatItIsGiven) {
  run([&](const World& world) {
    for (const shardline::Rule rule : {shardline::Rule::by_slice, shardline::Rule::by_tensor}) {
      loop.options.rule = rule;
      for (const int kind : {0, 1, 4}) {
        loop.optimizer = [&](Net& net) { return every_class()[kind].first(net.parameters()); };
        loop.expect_matches_one_process(world);
      }
    }
    const auto net = std::make_shared<Net>();
    EXPECT_EQ(wrap(net, world, loop.options).rules().front(), "by tensor");
    loop.options.rule = shardline::Rule::fused;
    expect_error<std::invalid_argument>(
        [&] { const NetEngine engine(net, optim::RMSprop(net->parameters()), world, loop.options); },
        {"RMSprop cannot be fused"});
  });
}

TEST_P(AnyOptimizer, StateGoesToAPlainOptimizerAndBack) {
  run([&](const World& world) {
    for (const auto& [make, rule] : every_class()) {
      const auto reference = std::make_shared<Net>();
      const auto plain = make(reference->parameters());
      const auto net = std::make_shared<Net>();
      NetEngine engine(net, std::move(*make(net->parameters())), world, small_buckets(loop.options));
      EXPECT_EQ(engine.rules(), std::vector{rule});
      const auto copy_state = [](const Optimizer& from, Optimizer& to) {
        std::stringstream bytes;
        torch::save(from, bytes);
        to.state().clear();
        torch::load(to, bytes);
      };
      for (int step = 0; step < 4; ++step) {
        if (step == 1) copy_state(engine.optimizer(), *plain);
        if (step == 3) copy_state(*plain, engine.optimizer());
        train(engine, world.rank(), step, step + 1);
        plain_backward(*reference, world.size(), step);
        plain->step();
      }
      expect_close(weights_of(*net), weights_of(*reference), loop.tolerance);
    }
  });
}

TEST_P(AnyOptimizer, AListStepsUnderOneNormTogetherInAnyOrderOrAlone) {
  loop.options.max_grad_norm = 0.3;
  run([&](const World& world) {
    const Make first = every_class()[3].first;
    const Make second = every_class()[0].first;
    const auto reference = std::make_shared<Net>();
    const std::array plain{first(named(*reference, 'w')), second(named(*reference, 'b'))};
    const auto net = std::make_shared<Net>();
    NetEngine engine(net, {std::move(*first(named(*net, 'w'))), std::move(*second(named(*net, 'b')))}, world,
                     small_buckets(loop.options));
    int step = 0;
    for (const std::vector<int>& order : std::vector<std::vector<int>>{{}, {0, 1}, {1, 0}, {1}, {0}, {}}) {
      engine.backward(engine.forward(batch({world.rank(), step})));
      if (order.empty()) engine.step();
      for (const int o : order) engine.optimizers()[o]->step();
      net->zero_grad();

      plain_backward(*reference, world.size(), step++);
      torch::nn::utils::clip_grad_norm_(reference->parameters(), 0.3);
      for (const int o : order.empty() ? std::vector{0, 1} : order) plain.at(o)->step();
    }
    expect_close(weights_of(*net), weights_of(*reference), loop.tolerance);
  });
}

TEST_P(AnyOptimizer, AGroupAddedAfterWrappingTrains) {
  use_body({}, [](Net& net) {
    for (const Tensor& bias : named(net, 'b')) bias.requires_grad_(false);
  });
  loop.after_step = [](Net& net, Optimizer& optimizer, int step) {
    if (step != 1) return;
    for (const Tensor& bias : named(net, 'b')) bias.requires_grad_(true);
    optimizer.add_param_group(named(net, 'b'));
  };
  run([&](const World& world) {
    for (const int kind : {0, 3}) {
      loop.optimizer = [&](Net& net) { return every_class()[kind].first(named(net, 'w')); };
      loop.expect_matches_one_process(world);
    }
  });
}

TEST_P(AnyOptimizer, StateOfTheWrongShapeIsRefusedBeforeAnythingChanges) {
  run([&](const World& world) {
    const auto net = std::make_shared<Net>();
    NetEngine engine = wrap(net, world, loop.options);
    train(engine, world.rank(), 0, 1);
    const auto before = weights_of(*net);
    *first_slot(engine.optimizer(), (*net)["w2"]) = torch::zeros({3});
    expect_error<std::invalid_argument>([&] { train(engine, world.rank(), 1, 2); }, {"w2", "exp_avg"});
    expect_close(weights_of(*net), before, 0);
  });
}

TEST_P(AnyOptimizer, SavingTheStateOnOneRankAloneNamesTheFix) {
  run([&](const World& world) {
    NetEngine engine = wrap(std::make_shared<Net>(), world, loop.options);
    train(engine, world.rank(), 0, 1);
    expect_error<shardline::RankError>(
        [&] {
          std::stringstream bytes;
          if (world.rank() == 0) torch::save(engine.optimizer(), bytes);
          train(engine, world.rank(), 1, 2);
        },
        {"torch::save(optimizer)", "all ranks"});
  });
}

}  // namespace
