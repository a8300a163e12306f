#include "engine/shard/ownership.h"

#include <torch/csrc/autograd/function.h>

#include "engine/shard/passes.h"

namespace shardline {
namespace {

namespace autograd = torch::autograd;

struct BeforeHook final : autograd::FunctionPreHook {
  BeforeHook(at::Tensor leaf, Passes& passes, bool owned)
      : leaf(std::move(leaf)), passes(passes), owned(owned) {}

  autograd::variable_list operator()(const autograd::variable_list& gradients) override {
    if (owned || !owner_of(leaf)) passes.before_gradient();
    return gradients;
  }

  at::Tensor leaf;
  Passes& passes;
  bool owned;
};

struct AfterHook final : autograd::FunctionPostHook {
  explicit AfterHook(Owner owner) : owner(owner) {}

  autograd::variable_list operator()(const autograd::variable_list& outputs,
                                     const autograd::variable_list& /*inputs*/) override {
    owner.passes->after_gradient(owner.parameter);
    return outputs;
  }

  Owner owner;
};

}  // namespace

struct LeafHooks::Attached {
  /// The tensor holds its node weakly, so without this the hooks would go with each graph.
  decltype(autograd::impl::grad_accumulator(at::Tensor())) node;
  const autograd::FunctionPreHook* before = nullptr;
  const autograd::FunctionPostHook* after = nullptr;
};

LeafHooks::LeafHooks(const at::Tensor& leaf, Passes& passes, std::optional<int> parameter)
    : attached_(std::make_unique<Attached>()) {
  // A frozen tensor has no node, but finds this one again when it thaws.
  const bool trainable = leaf.requires_grad();
  leaf.set_requires_grad(true);
  attached_->node = autograd::impl::grad_accumulator(leaf);
  leaf.set_requires_grad(trainable);
  auto before = std::make_unique<BeforeHook>(leaf, passes, parameter.has_value());
  attached_->before = before.get();
  attached_->node->add_pre_hook(std::move(before));
  if (!parameter) return;
  auto after = std::make_unique<AfterHook>(Owner{&passes, *parameter});
  attached_->after = after.get();
  attached_->node->add_post_hook(std::move(after));
}

LeafHooks::~LeafHooks() {
  std::erase_if(attached_->node->pre_hooks(),
                [&](const auto& hook) { return hook.get() == attached_->before; });
  std::erase_if(attached_->node->post_hooks(),
                [&](const auto& hook) { return hook.get() == attached_->after; });
}

bool LeafHooks::observed() const {
  autograd::Node& node = *attached_->node;
  const auto is_foreign = [](const auto& hook) {
    return dynamic_cast<const BeforeHook*>(hook.get()) == nullptr;
  };
  return std::ranges::any_of(node.pre_hooks(), is_foreign) || node.post_hooks().size() > 1 ||
         !node.tensor_pre_hooks().empty() || node.tensor_post_acc_grad_hooks() != nullptr;
}

std::optional<Owner> owner_of(const at::Tensor& tensor) {
  const auto node = autograd::impl::try_get_grad_accumulator(tensor);
  if (!node) return std::nullopt;
  for (const auto& hook : node->post_hooks()) {
    if (const auto* ours = dynamic_cast<const AfterHook*>(hook.get())) return ours->owner;
  }
  return std::nullopt;
}

}  // namespace shardline
