#include "shardline/linear.h"

#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/custom_function.h>

#include "engine/backend/cpu_gemm.h"
#include "engine/backward/tracker.h"

namespace shardline {
namespace {

namespace autograd = torch::autograd;

/// `a` times `b`, plus `bias` if it is defined.
at::Tensor product(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias = {}) {
  if (gemm_is_emulated(a) && a.dtype() == b.dtype()) {
    return product(a.to(c10::kFloat), b.to(c10::kFloat), bias.defined() ? bias.to(c10::kFloat) : bias)
        .to(a.dtype());
  }
  return bias.defined() ? at::addmm(bias, a, b) : at::mm(a, b);
}

/// Whether this backward accumulates into `.grad` and is not itself differentiated. In
/// autograd::grad() and with create_graph the caller wants the gradient as a tensor.
bool is_ordinary_backward() { return !at::GradMode::is_enabled() && internals::graph_accumulates(); }

struct LinearIntoBucket : autograd::Function<LinearIntoBucket> {
  static at::Tensor forward(autograd::AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias) {
    context->save_for_backward({input, weight});
    // Saved-tensor hooks may hand back a copy, which no engine owns.
    context->saved_data["leaf"] = weight;
    context->saved_data["biased"] = bias.has_value();
    return product(input, weight.t(), bias.value_or(at::Tensor()));
  }

  static autograd::variable_list backward(autograd::AutogradContext* context,
                                          autograd::variable_list gradients) {
    const autograd::variable_list saved = context->get_saved_variables();
    const at::Tensor output = gradients[0].contiguous();
    autograd::variable_list results(3);
    if (context->needs_input_grad(0)) results[0] = product(output, saved[1]);
    if (context->saved_data["biased"].toBool() && context->needs_input_grad(2)) results[2] = output.sum(0);
    if (!context->needs_input_grad(1)) return results;
    // The weight's own node still runs, with no gradient, and tells the engine that it is complete.
    const auto owner =
        is_ordinary_backward() ? owner_of(context->saved_data["leaf"].toTensor()) : std::nullopt;
    if (!owner || !owner->tracker->add_product(owner->parameter, output, saved[0].contiguous())) {
      results[1] = product(output.t(), saved[0]);
    }
    return results;
  }
};

}  // namespace

at::Tensor linear(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias) {
  const bool plain = weight.dim() == 2 && input.dim() > 0 && input.layout() == c10::kStrided &&
                     !input.is_nested() && input.numel() > 0 && input.size(-1) == weight.size(1) &&
                     input.dtype() == weight.dtype() && kernel_dtype(weight.scalar_type()) &&
                     (!bias.defined() || bias.dim() == 1) && weight.is_leaf();
  const c10::DeviceType device = weight.device().type();
  const bool recast = at::autocast::is_autocast_available(device) &&
                      at::autocast::is_autocast_enabled(device) &&
                      at::autocast::get_autocast_dtype(device) != weight.scalar_type();
  if (!plain || recast) return at::linear(input, weight, bias);
  std::vector<std::int64_t> sizes = input.sizes().vec();
  sizes.back() = weight.size(0);
  const c10::impl::ExcludeDispatchKeyGuard as_given(c10::autocast_dispatch_keyset);
  return LinearIntoBucket::apply(input.reshape({-1, weight.size(1)}), weight,
                                 bias.defined() ? std::optional(bias) : std::nullopt)
      .view(sizes);
}

std::shared_ptr<torch::nn::Module> LinearImpl::clone(const std::optional<c10::Device>& device) const {
  auto copy = std::make_shared<LinearImpl>(options);
  copy->weight.set_data(
      weight.detach().to(device.value_or(weight.device()), weight.scalar_type(), false, true));
  if (bias.defined()) {
    copy->bias.set_data(bias.detach().to(copy->weight.device(), bias.scalar_type(), false, true));
  }
  return copy;
}

}  // namespace shardline
