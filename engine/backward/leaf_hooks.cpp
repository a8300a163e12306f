#include "engine/backward/leaf_hooks.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>

#include <unordered_set>

#include "engine/backward/tracker.h"

namespace shardline {
namespace {

namespace autograd = torch::autograd;

struct BeforeHook final : autograd::FunctionPreHook {
  BeforeHook(at::Tensor leaf, BackwardTracker& tracker, bool owned)
      : leaf(std::move(leaf)), tracker(tracker), owned(owned) {}

  autograd::variable_list operator()(const autograd::variable_list& gradients) override {
    if (owned || !owner_of(leaf)) tracker.before_gradient();
    return gradients;
  }

  at::Tensor leaf;
  BackwardTracker& tracker;
  bool owned;
};

struct AfterHook final : autograd::FunctionPostHook {
  explicit AfterHook(Owner owner) : owner(owner) {}

  autograd::variable_list operator()(const autograd::variable_list& outputs,
                                     const autograd::variable_list& /*inputs*/) override {
    owner.tracker->after_gradient(owner.parameter);
    return outputs;
  }

  Owner owner;
};

const at::Tensor* leaf_of(autograd::Node* node) {
  // Only accumulators have this number, and it is cheaper to test than the type.
  const auto* accumulator =
      node->sequence_nr() == UINT64_MAX ? dynamic_cast<autograd::AccumulateGrad*>(node) : nullptr;
  return accumulator != nullptr ? &accumulator->variable : nullptr;
}

}  // namespace

std::vector<at::Tensor> leaves_of_current_graph() {
  std::vector<at::Tensor> leaves;
  for (autograd::Node* node : *autograd::get_current_graph_task_nodes_in_graph()) {
    if (const at::Tensor* leaf = leaf_of(node)) leaves.push_back(*leaf);
  }
  return leaves;
}

std::vector<at::Tensor> leaves_under(const at::Tensor& tensor) {
  if (tensor.is_leaf()) return {tensor};
  std::vector<at::Tensor> leaves;
  std::vector<autograd::Node*> open{tensor.grad_fn().get()};
  std::unordered_set<autograd::Node*> seen;
  while (!open.empty()) {
    autograd::Node* node = open.back();
    open.pop_back();
    if (const at::Tensor* leaf = leaf_of(node)) leaves.push_back(*leaf);
    for (const autograd::Edge& edge : node->next_edges()) {
      if (edge.function && seen.insert(edge.function.get()).second) open.push_back(edge.function.get());
    }
  }
  return leaves;
}

struct LeafHooks::Attached {
  /// The tensor holds its node weakly, so without this the hooks would go with each graph.
  decltype(autograd::impl::grad_accumulator(at::Tensor())) node;
  const autograd::FunctionPreHook* before = nullptr;
  const autograd::FunctionPostHook* after = nullptr;
};

LeafHooks::LeafHooks(const at::Tensor& leaf, BackwardTracker& tracker, std::optional<int> parameter)
    : attached_(std::make_unique<Attached>()) {
  // A frozen tensor has no node, but finds this one again when it thaws.
  const bool trainable = leaf.requires_grad();
  leaf.set_requires_grad(true);
  attached_->node = autograd::impl::grad_accumulator(leaf);
  leaf.set_requires_grad(trainable);
  auto before = std::make_unique<BeforeHook>(leaf, tracker, parameter.has_value());
  attached_->before = before.get();
  attached_->node->add_pre_hook(std::move(before));
  if (!parameter) return;
  auto after = std::make_unique<AfterHook>(Owner{&tracker, *parameter});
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
         !node.tensor_pre_hooks().empty() || observed_after_accumulation();
}

bool LeafHooks::observed_after_accumulation() const {
  return attached_->node->tensor_post_acc_grad_hooks() != nullptr;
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
