#include "tests/support/loop.h"

#include <ATen/CPUGeneratorImpl.h>

Tensor batch(const At& at, std::int64_t rows) {
  return torch::randn({rows, kWidth},
                      at::detail::createCPUGenerator(1 + at.rank + 100 * at.step + 100'000 * at.micro));
}

Net::Net(int layers, std::uint64_t seed, std::int64_t width) {
  torch::manual_seed(seed);
  std::vector<int> all;
  for (int i = 0; i < layers; ++i) {
    register_parameter("w" + std::to_string(i),
                       torch::randn({width, i == 0 ? kWidth : width}) / std::sqrt(width));
    register_parameter("b" + std::to_string(i), torch::randn({width}) / 4);
    all.push_back(i);
  }
  body = [all](Net& net, const Tensor& x, const At&) { return loss_of(net.route(all, x)); };
}

Tensor Net::operator[](const std::string& name) const {
  const auto parameters = named_parameters();
  return parameters.contains(name) ? parameters[name] : named_buffers()[name];
}

Tensor Net::layer(int index, const Tensor& x) const {
  const Tensor weight = (*this)["w" + std::to_string(index)];
  const Tensor bias = (*this)["b" + std::to_string(index)];
  return (into_bucket ? shardline::linear(x, weight, bias) : torch::linear(x, weight, bias)).tanh();
}

Tensor Net::route(const std::vector<int>& layers, Tensor x) const {
  for (const int index : layers) x = layer(index, x);
  return x;
}

Tensor loss_of(const Tensor& output) { return (output.to(torch::kFloat) - 0.5).square().mean(); }

torch::optim::AdamW adamw(const std::vector<Tensor>& parameters) {
  return torch::optim::AdamW(parameters, torch::optim::AdamWOptions(1e-2).eps(1e-2).weight_decay(0.1));
}

Tensor* first_slot(Optimizer& optimizer, const Tensor& parameter) {
  namespace optim = torch::optim;
  const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
  optim::OptimizerParamState* state = found == optimizer.state().end() ? nullptr : found->second.get();
  if (auto* adam = dynamic_cast<optim::AdamParamState*>(state)) return &adam->exp_avg();
  if (auto* adamw = dynamic_cast<optim::AdamWParamState*>(state)) return &adamw->exp_avg();
  if (auto* sgd = dynamic_cast<optim::SGDParamState*>(state)) return &sgd->momentum_buffer();
  if (auto* rmsprop = dynamic_cast<optim::RMSpropParamState*>(state)) return &rmsprop->square_avg();
  if (auto* adagrad = dynamic_cast<optim::AdagradParamState*>(state)) return &adagrad->sum();
  return nullptr;
}

shardline::Options small_buckets(shardline::Options options) {
  if (options.bucket_bytes == 0) options.bucket_bytes = 512;
  return options;
}

NetEngine wrap(const std::shared_ptr<Net>& net, const shardline::World& world,
               const shardline::Options& options) {
  return {net, adamw(net->parameters()), world, small_buckets(options)};
}

void train(NetEngine& engine, int rank, int from, int to) {
  for (int step = from; step < to; ++step) {
    engine.backward(engine.forward(batch({rank, step}), At{rank, step}));
    engine.step();
  }
}

std::map<std::string, Tensor> weights_of(const torch::nn::Module& model) {
  std::map<std::string, Tensor> weights;
  for (const auto& tensors : {model.named_parameters(), model.named_buffers()}) {
    for (const auto& item : tensors) weights[item.key()] = item.value().detach().cpu().clone();
  }
  return weights;
}

void expect_close(const std::map<std::string, Tensor>& actual, const std::map<std::string, Tensor>& expected,
                  double tolerance) {
  ASSERT_EQ(actual.size(), expected.size());
  for (const auto& [name, want] : expected) {
    const Tensor& got = actual.at(name);
    ASSERT_EQ(got.sizes(), want.sizes()) << name;
    if (want.numel() == 0) continue;
    EXPECT_LE((got.to(torch::kDouble) - want.to(torch::kDouble)).abs().max().item<double>(), tolerance)
        << name;
  }
}

namespace {

/// Returns the norm of the gradients.
double plain_step(const Loop& loop, Net& net, Optimizer& optimizer, int ranks, int step) {
  double total = loop.weighted ? 0 : ranks;
  std::vector<At> batches;
  for (int micro = 0; micro < loop.micros(step); ++micro) {
    for (int rank = 0; rank < ranks; ++rank) {
      batches.push_back({rank, step, micro});
      if (loop.weighted) total += static_cast<double>(loop.rows(batches.back()));
    }
  }
  for (const At& at : batches) {
    const std::int64_t rows = loop.rows(at);
    if (rows > 0) {
      (net.forward(batch(at, rows), at) * (loop.weighted ? static_cast<double>(rows) : 1) / total).backward();
    }
  }
  loop.before_step(net, step);
  std::vector<Tensor> trained;
  for (const auto& group : optimizer.param_groups()) {
    for (const Tensor& parameter : group.params()) {
      if (!parameter.grad().defined()) continue;
      parameter.mutable_grad() = parameter.grad().to_dense();
      trained.push_back(parameter);
    }
  }
  double squares = 0;
  for (const Tensor& parameter : trained) squares += parameter.grad().square().sum().item<double>();
  const double clip =
      std::min(1.0, loop.options.max_grad_norm.value_or(HUGE_VAL) / (std::sqrt(squares) + 1e-6));
  for (const Tensor& parameter : trained) parameter.grad().mul_(clip);
  optimizer.step();
  optimizer.zero_grad();
  loop.after_step(net, optimizer, step);
  return std::sqrt(squares);
}

}  // namespace

void Loop::expect_matches_one_process(const shardline::World& world) const {
  const auto net = model();
  // Nothing is read until the end, since a read would order the streams by accident.
  std::vector<shardline::StepResult> results;
  NetEngine engine(net, std::move(*optimizer(*net)), world, small_buckets(options));
  for (int step = 0; step < steps; ++step) {
    for (int micro = 0; micro < micros(step); ++micro) {
      const At at{world.rank(), step, micro};
      const Tensor loss = engine.forward(batch(at, rows(at)), at);
      if (plain) {
        loss.backward();
      } else {
        engine.backward(loss, {.last = !hint || micro + 1 == micros(step),
                               .weight = weighted ? std::optional<double>(rows(at)) : std::nullopt});
      }
    }
    before_step(*net, step);
    if (plain) {
      engine.optimizer().step();
      engine.optimizer().zero_grad();
    } else {
      results.push_back(engine.step());
    }
    after_step(*net, engine.optimizer(), step);
  }
  const auto trained = weights_of(*net);

  const auto reference = model();
  reference->into_bucket = false;
  const auto reference_optimizer = optimizer(*reference);
  for (int step = 0; step < steps; ++step) {
    const double norm = plain_step(*this, *reference, *reference_optimizer, world.size(), step);
    if (plain) continue;
    EXPECT_NEAR(results[step].grad_norm(), norm, 5 * tolerance * (1 + norm)) << "step " << step;
  }
  expect_close(trained, weights_of(*reference), tolerance);
  const auto reads_of = [](const Net& reader) {
    std::map<std::string, Tensor> reads;
    for (const Tensor& read : reader.seen) reads["read " + std::to_string(reads.size())] = read.cpu();
    return reads;
  };
  expect_close(reads_of(*net), reads_of(*reference), 5 * tolerance);
}
