// Random models and loops against one process, with random reads and edits of gradients, state and weights
// between the calls. SHARDLINE_TEST_CASES=5000 runs it for longer, and SHARDLINE_TEST_SEED starts it
// elsewhere.
#include <random>

#include "engine/util/environment.h"
#include "engine/util/failure.h"
#include "tests/support/loop.h"

namespace {

int from_environment(const char* name, int otherwise) {
  return std::stoi(shardline::process_variable(name).value_or(std::to_string(otherwise)));
}

/// Dice that fall the same way wherever they are made from the same numbers.
class Dice {
 public:
  Dice(std::initializer_list<int> numbers) {
    std::seed_seq seeds(numbers);
    random_.seed(seeds);
  }
  int below(int limit) { return static_cast<int>(random_() % limit); }
  bool one_in(int odds) { return below(odds) == 0; }

 private:
  std::mt19937 random_;
};

std::string name(char kind, int layer) { return kind + std::to_string(layer); }

std::shared_ptr<Net> random_model(int seed) {
  Dice dice{seed, 1};
  auto net = std::make_shared<Net>(0, seed);
  const int layers = 1 + dice.below(6);
  for (int i = 0; i < layers; ++i) {
    const bool tied = i > 0 && dice.one_in(4);
    const std::int64_t hidden = tied ? (*net)[name('w', i - 1)].size(0) : dice.below(30);
    const Tensor fresh = dice.one_in(4) ? torch::randn({kWidth, hidden}).t() : torch::randn({hidden, kWidth});
    net->register_parameter(name('w', i), tied ? (*net)[name('w', i - 1)] : fresh / 3, !dice.one_in(5));
    net->register_parameter(name('b', i), torch::randn({hidden}), !dice.one_in(5));
    net->register_parameter(name('v', i), torch::randn({hidden, kWidth}) / 5);
  }
  net->register_parameter("gain", torch::tensor(1.0));
  net->into_bucket = dice.one_in(2);
  net->body = [seed, layers, routed = dice.one_in(2)](Net& n, Tensor x, const At& at) {
    Dice route{seed, at.rank, at.step, at.micro};
    for (int hop = routed ? route.below(2 * layers) : layers; hop > 0; --hop) {
      const int i = routed ? route.below(layers) : layers - hop;
      x = x + n.layer(i, x).mm(n[name('v', i)]);
    }
    return loss_of((x * n["gain"]).tanh());
  };
  return net;
}

std::unique_ptr<Optimizer> random_optimizer(int seed, Net& net) {
  std::vector<Tensor> unique;
  for (const Tensor& parameter : net.parameters()) {
    if (std::ranges::none_of(unique, [&](const Tensor& seen) { return seen.is_same(parameter); })) {
      unique.push_back(parameter);
    }
  }
  Dice dice{seed, 2};
  namespace optim = torch::optim;
  const double momentum = 0.4 * dice.below(3);
  switch (dice.below(7)) {
    case 0: return std::make_unique<optim::Adam>(unique, optim::AdamOptions(1e-2).eps(1e-2).amsgrad(true));
    case 1:
      return std::make_unique<optim::RMSprop>(unique,
                                              optim::RMSpropOptions(3e-3).eps(1e-2).momentum(momentum));
    case 2:
      return std::make_unique<optim::Adagrad>(unique, optim::AdagradOptions(1e-2).eps(1e-2).lr_decay(0.1));
    case 3:
    case 4:
      return std::make_unique<optim::SGD>(unique,
                                          optim::SGDOptions(0.1).momentum(momentum).weight_decay(0.05));
    default: return std::make_unique<optim::AdamW>(adamw(unique));
  }
}

using Habit = std::function<void(Tensor& parameter)>;

/// Calls one of `habits`, on one of the model's parameters, a few times or never.
void practise(Dice& dice, const Net& net, const std::vector<Habit>& habits) {
  const torch::NoGradGuard no_grad;
  std::vector<Tensor> parameters = net.parameters();
  for (int count = dice.one_in(3) ? 0 : dice.below(5); count > 0; --count) {
    Tensor& parameter = parameters[dice.below(static_cast<int>(parameters.size()))];
    const Habit& habit = habits[dice.below(static_cast<int>(habits.size()))];
    if (parameter.numel() > 0) habit(parameter);
  }
}

std::vector<Habit> gradient_habits(Net& net) {
  const auto on_gradient = [](const std::function<void(Tensor&, const Tensor&)>& work) -> Habit {
    return [work](Tensor& parameter) {
      if (parameter.grad().defined()) work(parameter.mutable_grad(), parameter);
    };
  };
  const auto read = [&](const std::function<Tensor(const Tensor&)>& reader) {
    return on_gradient([&net, reader](Tensor& g, const Tensor&) { net.seen.push_back(reader(g)); });
  };
  return {read([](const Tensor& g) { return g.norm(); }),
          read([](const Tensor& g) { return g.norm(1) / 100; }),
          read([](const Tensor& g) { return g.norm(INFINITY); }),
          read([](const Tensor& g) { return g.clone(); }),
          read([](const Tensor& g) { return g.mean(); }),
          [&net](Tensor&) { torch::nn::utils::clip_grad_norm_(net.parameters(), 0.2); },
          [&net](Tensor&) { torch::nn::utils::clip_grad_value_(net.parameters(), 0.02); },
          on_gradient([](Tensor& g, const Tensor&) { g.mul_(-0.5); }),
          on_gradient([](Tensor& g, const Tensor&) { g.div_(g.norm() + 1); }),
          on_gradient([](Tensor& g, const Tensor&) { g.add_(0.01); }),
          on_gradient([](Tensor& g, const Tensor&) { g.zero_(); }),
          on_gradient([](Tensor& g, const Tensor& p) { g.add_(p, 0.1); }),
          on_gradient([](Tensor& g, const Tensor&) { g.sub_(g.mean()); }),
          on_gradient([](Tensor& g, const Tensor&) { g.unsqueeze(-1).select(0, 0).fill_(0.1); }),
          on_gradient([](Tensor& g, const Tensor&) { g = g * 2; }),
          on_gradient([](Tensor& g, const Tensor&) { g.reset(); })};
}

std::vector<Habit> state_and_weight_habits(Net& net, Optimizer& optimizer) {
  const auto on_slot = [&](const std::function<void(Tensor&)>& work) -> Habit {
    return [&optimizer, work](Tensor& parameter) {
      if (Tensor* slot = first_slot(optimizer, parameter)) work(*slot);
    };
  };
  // LibTorch's Adagrad makes its state in its constructor, and cannot step without.
  const bool can_forget = dynamic_cast<torch::optim::AdagradOptions*>(&optimizer.defaults()) == nullptr;
  return {on_slot([&net](Tensor& slot) { net.seen.push_back(slot.clone()); }),
          on_slot([](Tensor& slot) { slot.mul_(0.5); }),
          on_slot([](Tensor& slot) { slot.zero_(); }),
          on_slot([](Tensor& slot) { slot.unsqueeze(-1).select(0, 0).fill_(0.01); }),
          on_slot([](Tensor& slot) { slot = slot.abs() + 0.01; }),
          [&optimizer, can_forget](Tensor& p) {
            if (can_forget) optimizer.state().erase(p.unsafeGetTensorImpl());
          },
          [&optimizer, can_forget](Tensor&) {
            if (can_forget) optimizer.state().clear();
          },
          [&net](Tensor& p) { net.seen.push_back(p.clone()); },
          [](Tensor& p) { p.clamp_(-0.3, 0.3); },
          [](Tensor& p) { p.set_data(p * 0.9); },
          [&net](Tensor& p) {
            const Tensor kept = p.data();
            p.set_data(torch::zeros_like(p));
            net.seen.push_back(p.sum());
            p.set_data(kept);
          }};
}

Loop random_loop(int seed) {
  Dice dice{seed, 3};
  Loop loop;
  loop.options.stage = 1 + dice.below(3);
  loop.options.offload = static_cast<shardline::Offload>(dice.below(3));
  loop.options.cache_bytes = dice.one_in(2) ? 0 : 256 << dice.below(6);
  loop.options.bucket_bytes = 32 << dice.below(9);
  loop.options.overlap = static_cast<shardline::Overlap>(dice.below(4));
  if (dice.one_in(2)) loop.options.max_grad_norm = 0.1;
  loop.hint = dice.one_in(2);
  loop.plain = dice.one_in(4);
  loop.weighted = !loop.plain && dice.one_in(3);
  loop.model = [seed] { return random_model(seed); };
  loop.optimizer = [seed](Net& net) { return random_optimizer(seed, net); };
  loop.micros = [seed](int step) { return 1 + Dice{seed, 4, step}.below(3); };
  loop.rows = [seed](const At& at) { return 1 + Dice{seed, 5, at.rank, at.step, at.micro}.below(6); };
  loop.before_step = [seed](Net& net, int step) {
    Dice habits{seed, 7, step};
    practise(habits, net, gradient_habits(net));
  };
  loop.after_step = [seed](Net& net, Optimizer& optimizer, int step) {
    Dice toggles{seed, 6, step};
    practise(toggles, net, state_and_weight_habits(net, optimizer));
    for (const auto& item : net.named_parameters()) {
      if (item.key() != "gain" && toggles.one_in(8)) {
        item.value().requires_grad_(!item.value().requires_grad());
      }
    }
  };
  return loop;
}

class Differential : public testing::TestWithParam<std::tuple<On, int>> {};
INSTANTIATE_TEST_SUITE_P(
    , Differential, testing::Combine(testing::Values(On::native, On::gloo, On::sim), testing::Range(1, 5)),
    [](const auto& info) {
      return name_of(std::get<0>(info.param)) + "_ranks" + std::to_string(std::get<1>(info.param));
    });

TEST_P(Differential, RandomModelsAndLoopsMatchOneProcess) {
  const auto [on, ranks] = GetParam();
  const int first = from_environment("SHARDLINE_TEST_SEED", 100'000 * ranks + 10'000 * static_cast<int>(on));
  on_ranks(ranks, on, [&](const shardline::World& world) {
    for (int seed = first; seed < first + from_environment("SHARDLINE_TEST_CASES", 15); ++seed) {
      SCOPED_TRACE("SHARDLINE_TEST_SEED=" + std::to_string(seed));
      random_loop(seed).expect_matches_one_process(world);
      if (world.any(HasFailure())) return;
    }
  });
}

}  // namespace
