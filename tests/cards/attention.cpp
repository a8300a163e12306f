// CPU kernels for the operators of fused attention, which only CUDA has. With them torch chooses a kernel as
// it does on a card, and keeps the same tensors. The scores are whole, but lie in host memory.
#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <torch/library.h>

namespace cards {
namespace {

using at::Tensor;

struct Attention {
  Attention(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& bias, double dropout,
            bool causal, std::optional<double> given_scale, const Tensor& seed)
      : group(query.size(1) / key.size(1)),
        scale(given_scale.value_or(1 / std::sqrt(query.size(3)))),
        q(query.to(c10::kFloat)),
        k(key.to(c10::kFloat).repeat_interleave(group, 1)),
        v(value.to(c10::kFloat).repeat_interleave(group, 1)) {
    Tensor scores = q.matmul(k.mT()).mul_(scale);
    if (bias.defined()) scores.add_(bias);
    if (causal) scores.masked_fill_(at::ones({q.size(2), k.size(2)}, c10::kBool).triu_(1), -INFINITY);
    shares = scores.softmax(-1).masked_fill_(scores.amax(-1, true).isneginf(), 0);
    kept = dropout == 0
               ? at::ones({})
               : at::empty_like(shares)
                     .bernoulli_(1 - dropout, at::detail::createCPUGenerator(seed.item<std::int64_t>()))
                     .div_(1 - dropout);
  }

  /// Laid out with the heads innermost, as CUDA's results are.
  static Tensor result(const Tensor& values, const Tensor& like) {
    return values.to(like.scalar_type()).transpose(1, 2).contiguous().transpose(1, 2);
  }

  [[nodiscard]] Tensor output(const Tensor& query) const { return result(shares.mul(kept).matmul(v), query); }

  [[nodiscard]] std::tuple<Tensor, Tensor, Tensor, Tensor> gradients(const Tensor& grad_output) const {
    const Tensor grad = grad_output.to(c10::kFloat);
    const Tensor of_shares = grad.matmul(v.mT()).mul_(kept);
    const Tensor of_scores = of_shares.sub_(of_shares.mul(shares).sum(-1, true)).mul_(shares);
    const auto by_group = [&](const Tensor& all) {
      return result(all.unflatten(1, {-1, group}).sum(2), grad_output);
    };
    return {result(of_scores.matmul(k).mul_(scale), grad_output),
            by_group(of_scores.mT().matmul(q).mul_(scale)), by_group(shares.mul(kept).mT().matmul(grad)),
            of_scores.to(grad_output.scalar_type())};
  }

  std::int64_t group;
  double scale;
  Tensor q, k, v, shares, kept;
};

Tensor seed_for(double dropout) {
  return dropout == 0 ? at::zeros({}, c10::kLong) : at::randint(INT64_MAX, {}, c10::kLong);
}
Tensor log_sum_exp(const Tensor& query) { return at::zeros(query.sizes().slice(0, 3), c10::kFloat); }

auto efficient(const Tensor& query, const Tensor& key, const Tensor& value, const std::optional<Tensor>& bias,
               bool /*for_backward*/, double dropout, bool causal, std::optional<double> scale) {
  const Tensor seed = seed_for(dropout);
  return std::tuple(
      Attention(query, key, value, bias.value_or(Tensor()), dropout, causal, scale, seed).output(query),
      log_sum_exp(query), seed, seed.clone());
}

auto efficient_backward(const Tensor& grad, const Tensor& query, const Tensor& key, const Tensor& value,
                        const Tensor& bias, const Tensor& /*output*/, const Tensor& /*log_sum_exp*/,
                        const Tensor& seed, const Tensor& /*offset*/, double dropout,
                        std::array<bool, 4> needed, bool causal, std::optional<double> scale) {
  auto gradients = Attention(query, key, value, bias, dropout, causal, scale, seed).gradients(grad);
  if (!needed[3]) std::get<3>(gradients).reset();
  return gradients;
}

auto flash(const Tensor& query, const Tensor& key, const Tensor& value, double dropout, bool causal,
           bool /*debug*/, std::optional<double> scale) {
  const Tensor seed = seed_for(dropout);
  return std::tuple(Attention(query, key, value, {}, dropout, causal, scale, seed).output(query),
                    log_sum_exp(query), Tensor(), Tensor(), c10::SymInt(query.size(2)),
                    c10::SymInt(key.size(2)), seed, seed.clone(), at::empty({0}, query.options()));
}

auto flash_backward(const Tensor& grad, const Tensor& query, const Tensor& key, const Tensor& value,
                    const Tensor& /*output*/, const Tensor& /*log_sum_exp*/, const Tensor& /*starts*/,
                    const Tensor& /*key_starts*/, std::int64_t /*longest*/, std::int64_t /*longest_key*/,
                    double dropout, bool causal, const Tensor& seed, const Tensor& /*offset*/,
                    std::optional<double> scale) {
  const auto [of_query, of_key, of_value, of_bias] =
      Attention(query, key, value, {}, dropout, causal, scale, seed).gradients(grad);
  return std::tuple(of_query, of_key, of_value);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, CPU, m) {
  m.impl("_scaled_dot_product_efficient_attention", &efficient);
  m.impl("_scaled_dot_product_efficient_attention_backward", &efficient_backward);
  m.impl("_scaled_dot_product_flash_attention", &flash);
  m.impl("_scaled_dot_product_flash_attention_backward", &flash_backward);
}

}  // namespace cards
