// A training loop that runs twice: on the engine, and in one process of plain LibTorch that is given
// every rank's data.
#pragma once

#include <torch/torch.h>

#include "tests/support/ranks.h"

using torch::Tensor;

/// Which batch this is.
struct At {
  int rank = 0;
  int step = 0;
  int micro = 0;
};

constexpr std::int64_t kWidth = 12;

Tensor batch(const At& at, std::int64_t rows = 4);

/// A model whose tensors and forward are given by the test.
class Net : public torch::nn::Module {
 public:
  using Body = std::function<Tensor(Net&, const Tensor& x, const At&)>;

  /// `layers` pairs of "w0", "b0", ... The same seed gives the same weights.
  explicit Net(int layers = 4, std::uint64_t seed = 0, std::int64_t width = kWidth);

  Tensor operator[](const std::string& name) const;
  Tensor layer(int index, const Tensor& x) const;
  Tensor route(const std::vector<int>& layers, Tensor x) const;
  Tensor forward(const Tensor& x, const At& at = {}) { return body(*this, x, at); }

  /// Returns the loss. By default it runs every layer.
  Body body;
  bool into_bucket = false;  ///< Use shardline::linear.
  /// What the test has read between the calls. A Loop compares these too.
  std::vector<Tensor> seen;
};

Tensor loss_of(const Tensor& output);

using NetEngine = shardline::ShardedEngine<Net>;
using torch::optim::Optimizer;

/// The large epsilon keeps Adam from hiding a gradient of the wrong scale.
torch::optim::AdamW adamw(const std::vector<Tensor>& parameters);

/// The first tensor of a parameter's state in any of LibTorch's optimizers, or null if it has none.
Tensor* first_slot(Optimizer& optimizer, const Tensor& parameter);

/// With buckets so small that a toy model spans several.
shardline::Options small_buckets(shardline::Options options = {});
NetEngine wrap(const std::shared_ptr<Net>& net, const shardline::World& world,
               const shardline::Options& options = {});
void train(NetEngine& engine, int rank, int from, int to);

/// Copies on the CPU of the parameters and buffers.
std::map<std::string, Tensor> weights_of(const torch::nn::Module& model);
void expect_close(const std::map<std::string, Tensor>& actual, const std::map<std::string, Tensor>& expected,
                  double tolerance);

struct Loop {
  shardline::Options options;
  int steps = 4;
  std::function<std::shared_ptr<Net>()> model = [] { return std::make_shared<Net>(); };
  std::function<std::unique_ptr<Optimizer>(Net&)> optimizer = [](Net& net) {
    return std::make_unique<torch::optim::AdamW>(adamw(net.parameters()));
  };
  std::function<int(int step)> micros = [](int) { return 1; };
  std::function<std::int64_t(const At&)> rows = [](const At&) { return 4; };
  bool hint = true;       ///< Pass last=false.
  bool weighted = false;  ///< Weigh each loss by its rows.
  bool plain = false;     ///< Call loss.backward() and optimizer.step().
  std::function<void(Net&, int step)> before_step = [](Net&, int) {};
  std::function<void(Net&, Optimizer&, int step)> after_step = [](Net&, Optimizer&, int) {};
  double tolerance = 2e-5;

  void expect_matches_one_process(const shardline::World& world) const;
};
