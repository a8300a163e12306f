#include "engine/guard/leaf_check.h"

#include "engine/backward/leaf_hooks.h"
#include "engine/util/text.h"

namespace shardline {

// LibTorch's optimizers write through `.data`, which no version counter sees. So the values count.
LeafCheck::UntrainedLeaf::UntrainedLeaf(const at::Tensor& leaf)
    : leaf_(leaf.getIntrusivePtr()),
      gradient_(leaf.grad().getIntrusivePtr()),
      gradient_address_(leaf.grad().unsafeGetTensorImpl()),
      sum_(leaf.detach().sum()) {}

bool LeafCheck::UntrainedLeaf::untouched(const at::Tensor& leaf) const {
  return gradient_address_ == leaf.grad().unsafeGetTensorImpl() && sum_.equal(leaf.detach().sum());
}

void LeafCheck::note_input(const at::Tensor& tensor) {
  if (!tensor.requires_grad()) return;
  for (const at::Tensor& leaf : internals::leaves_under(tensor)) inputs_.insert(leaf);
}

void LeafCheck::note_leaves(const std::vector<at::Tensor>& leaves) {
  for (const at::Tensor& leaf : leaves) {
    if (!guard_.is_accounted_for(leaf)) leaves_.insert(leaf);
  }
}

void LeafCheck::check() {
  std::unordered_map<const void*, UntrainedLeaf> untrained;
  for (const at::Tensor& leaf : WeakTensorSet(leaves_).take()) {
    if (inputs_.contains(leaf) || guard_.is_accounted_for(leaf)) continue;
    const auto earlier = untrained_.find(leaf.unsafeGetTensorImpl());
    if (earlier != untrained_.end() && !earlier->second.untouched(leaf)) {
      guard_.account_for(leaf);  // somebody trains it
      continue;
    }
    // Asking the model is slow, and a tensor that is new in every step is an input.
    if (first_step_ || earlier != untrained_.end()) judge(leaf, earlier != untrained_.end());
    if (!guard_.is_accounted_for(leaf)) untrained.emplace(leaf.unsafeGetTensorImpl(), UntrainedLeaf(leaf));
  }
  untrained_ = std::move(untrained);
  leaves_ = inputs_ = {};
  saw_forward_ = first_step_ = false;
}

void LeafCheck::judge(const at::Tensor& leaf, bool unchanged_since_last_step) {
  const ModelSource::Claim claim = model_.claim(leaf);
  if (claim == ModelSource::Claim::in_an_optimizer) return guard_.account_for(leaf);
  for (const auto& [held, ignored] : guard_.known()) {
    if (!held.tensor.is_same(leaf)) continue;
    if (ignored) return guard_.ignore(leaf);
    // Unless it is a parameter, a tensor seen once may be an input that the model has kept.
    if (!held.is_parameter && !unchanged_since_last_step) return;
    guard_.refuse(
        text("model.{} (on {}) reaches the loss, but belongs to no engine or optimizer.\n{}", held.name,
             leaf.device().str(),
             held.holder.empty() ? "Add it to the optimizer before wrapping, or freeze it." : explain(held)));
  }
  if (claim == ModelSource::Claim::orphaned_parameter || (unchanged_since_last_step && saw_forward_)) {
    guard_.refuse(text(
        "a trainable tensor of shape {} on {} reaches the loss, but belongs to no engine or optimizer, and "
        "would never be trained.\nIf the model holds it in a plain member or container, register it with "
        "register_parameter or register_module. Otherwise freeze it, or call engine.ignore() on it.",
        shape_text(leaf.sizes()), leaf.device().str()));
  }
  if (unchanged_since_last_step) guard_.account_for(leaf);  // an input of a model that is called directly
}

}  // namespace shardline
