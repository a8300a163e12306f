#pragma once

#include <torch/nn/modules/linear.h>

namespace shardline {

/// torch::linear, except that backward writes the weight's gradient straight into the engine's
/// bucket. That saves a temporary the size of the weight, and a pass over it.
at::Tensor linear(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias = {});

/// torch::nn::Linear on shardline::linear. Its module holder is shardline::Linear.
class LinearImpl : public torch::nn::LinearImpl {
 public:
  using torch::nn::LinearImpl::LinearImpl;

  at::Tensor forward(const at::Tensor& input) { return shardline::linear(input, weight, bias); }

  [[nodiscard]] std::shared_ptr<Module> clone(
      const std::optional<c10::Device>& device = std::nullopt) const override;
};

TORCH_MODULE(Linear);

}  // namespace shardline
