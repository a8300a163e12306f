// Every benchmark is a race: its rivals take turns within one run, and it reports their ratios.
#pragma once

#include <benchmark/benchmark.h>
#include <shardline/shardline.h>
#include <torch/torch.h>

#include <map>

using Rivals = std::vector<std::pair<std::string, std::function<void()>>>;

/// Each rival's median milliseconds on the slowest rank, which also become counters of `state`.
std::map<std::string, double> race(benchmark::State& state, const Rivals& rivals);

/// All ranks must take the same number of turns.
#define RACE(function, turns) BENCHMARK(function)->Iterations(turns)->Unit(benchmark::kMillisecond)

inline shardline::World world() { return shardline::World::from_environment(); }

/// A stack of square linear layers.
class Stack : public torch::nn::Module {
 public:
  Stack(int layers, std::int64_t width, bool into_bucket = false) : into_bucket_(into_bucket) {
    for (int i = 0; i < layers; ++i) {
      weights_.push_back(
          register_parameter("w" + std::to_string(i), torch::randn({width, width}) / std::sqrt(width)));
    }
  }

  torch::Tensor forward(torch::Tensor x) {
    for (const auto& weight : weights_) {
      x = (into_bucket_ ? shardline::linear(x, weight) : torch::linear(x, weight)).tanh();
    }
    return x.square().mean();
  }

 private:
  std::vector<torch::Tensor> weights_;
  bool into_bucket_;
};

/// A model on an engine, with a batch.
struct Trainer {
  Trainer(const std::shared_ptr<Stack>& model, std::int64_t rows, shardline::Options options = {})
      : engine(model, torch::optim::AdamW(model->parameters(), 1e-4), world(),
               (options.max_grad_norm = 1, options)),
        batch(engine.place(torch::randn({rows, model->parameters()[0].size(1)}))) {}

  void steps(int count = 1) {
    for (int i = 0; i < count; ++i) {
      engine.backward(engine.forward(batch));
      engine.step();
    }
    engine.wait_for_parameters();
  }

  shardline::ShardedEngine<Stack> engine;
  torch::Tensor batch;
};
