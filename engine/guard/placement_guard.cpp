#include "engine/guard/placement_guard.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>

#include "engine/shard/ownership.h"
#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {
namespace {

namespace autograd = torch::autograd;

const void* id_of(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl(); }

bool same_tensors(const std::vector<NamedTensor>& a, const std::vector<NamedTensor>& b) {
  return std::ranges::equal(a, b, [](const auto& x, const auto& y) { return x.tensor.is_same(y.tensor); });
}

const at::Tensor* leaf_of(autograd::Node* node) {
  // Only accumulators have this number, and it is cheaper to test than the type.
  const auto* accumulator =
      node->sequence_nr() == UINT64_MAX ? dynamic_cast<autograd::AccumulateGrad*>(node) : nullptr;
  return accumulator != nullptr ? &accumulator->variable : nullptr;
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

std::string ignore_hint(const std::string& name) {
  return text("pass ignore=[\"{}\"] if this is intended", name.substr(0, name.find('[')));
}

}  // namespace

std::string explain(const LooseTensor& loose) {
  return text("It is held in {}, so moving the model does not move it{}.\n{}, or {}.", loose.holder,
              loose.tensor.requires_grad() ? ", and it would never be trained" : "", loose.fix,
              ignore_hint(loose.name));
}

void PlacementGuard::check_loose(ModelSource& model, const Options& options, const Job& job) {
  for (const LooseTensor& loose : model.loose()) {
    const at::Tensor& tensor = loose.tensor;
    // A model may keep data on the CPU, or a result that its next forward replaces.
    const bool harmless = (tensor.is_cpu() && !loose.is_parameter) || !tensor.is_leaf();
    if (tensor.device() == job.device || harmless || is_ignored(loose.name, options.ignore)) continue;
    throw PlacementError(
        placement_text(job.team.rank(), job.device,
                       text("model.{} is on {}.\n{}", loose.name, tensor.device().str(), explain(loose))));
  }
}

PlacementGuard::PlacementGuard(ModelSource& model, const Inventory& inventory,
                               const FlatParameters& parameters, const Options& options, const Job& job)
    : model_(model), parameters_(parameters), options_(options), job_(job), registry_(model.registry(true)) {
  for (const Item& item : inventory.outsiders) remember(accounted_, item.tensor);
  check_membership();
}

void PlacementGuard::refuse(std::string_view message) const {
  throw PlacementError(placement_text(job_.team.rank(), job_.device, message));
}

void PlacementGuard::remember(Sightings& sightings, const at::Tensor& tensor) {
  // An evaluation or an accumulation of any length must not pile up dead inputs.
  if (sightings.size() % 4096 == 4095) {
    std::erase_if(sightings, [](const auto& entry) { return entry.second.expired(); });
  }
  sightings.insert_or_assign(id_of(tensor), Weak(tensor.getIntrusivePtr()));
}

void PlacementGuard::ignore(const at::Tensor& tensor) {
  remember(accounted_, tensor);
  ignored_devices_.insert(tensor.device());
}

void PlacementGuard::check_membership() {
  constexpr std::string_view kFix =
      "Change the model before wrapping it, or write into the parameter, as load_state_dict does without "
      "assign=True.";
  std::vector<bool> present(parameters_.count());
  unsharded_.clear();
  std::string added;
  for (const NamedTensor& entry : registry_.parameters) {
    if (const auto p = parameters_.index_of(entry.tensor)) {
      present[*p] = true;
    } else if (is_ignored(entry.name, options_.ignore)) {
      ignore(entry.tensor);
    } else {
      unsharded_.push_back(entry);
      const bool known = accounted_.contains(id_of(entry.tensor)) || owner_of(entry.tensor);
      if (entry.tensor.requires_grad() && !known && added.empty()) added = entry.name;
    }
  }
  for (int p = 0; p < parameters_.count(); ++p) {
    if (present[p] || !parameters_[p].in_model) continue;
    const auto now = std::ranges::find(registry_.parameters, parameters_[p].name, &NamedTensor::name);
    refuse(
        text("model.{} was {} after wrapping, so the engine would train a tensor that the model no longer "
             "uses.\n{}",
             parameters_[p].name,
             now == registry_.parameters.end() ? "removed"
                                               : "replaced by a tensor on " + now->tensor.device().str(),
             kFix));
  }
  if (!added.empty()) {
    refuse(
        text("model.{} was added or replaced after wrapping, and would never be trained.\n{}", added, kFix));
  }
  for (const NamedTensor& entry : registry_.buffers) {
    if (!is_ignored(entry.name, options_.ignore)) unsharded_.push_back(entry);
  }
}

std::vector<int> PlacementGuard::check() {
  const Registry now = model_.registry(false);
  if (!same_tensors(now.parameters, registry_.parameters) || !same_tensors(now.buffers, registry_.buffers)) {
    registry_ = model_.registry(true);
    try {
      check_membership();
    } catch (const PlacementError&) {
      registry_ = {};  // so that the next check looks again
      throw;
    }
  }
  const auto require_device = [&](const std::string& name, const at::Tensor& tensor) {
    if (tensor.device() == job_.device) return;
    refuse(
        text("model.{} is on {}: it was moved or assigned after wrapping.\nKeep it on world.device, or {}.",
             name, tensor.device().str(), ignore_hint(name)));
  };
  std::vector<int> displaced;
  for (int p = 0; p < parameters_.count(); ++p) {
    const Parameter& parameter = parameters_[p];
    const at::Tensor& tensor = parameter.tensor;
    require_device(parameter.name, tensor);
    if (tensor.scalar_type() != parameter.dtype || tensor.sizes() != parameter.sizes) {
      refuse(text(
          "model.{} was converted from {} {} to {} {} after wrapping.\nConvert the model before wrapping it, "
          "or choose its dtype with precision.",
          parameter.name, c10::toString(parameter.dtype), shape_text(parameter.sizes),
          c10::toString(tensor.scalar_type()), shape_text(tensor.sizes())));
    }
    if (!parameters_.at_home(p)) displaced.push_back(p);
  }
  for (const NamedTensor& entry : unsharded_) require_device(entry.name, entry.tensor);
  return displaced;
}

at::Tensor PlacementGuard::place(const at::Tensor& tensor, std::string_view field) {
  if (!tensor.defined()) return tensor;
  if (tensor.requires_grad()) {
    for (const at::Tensor& leaf : leaves_under(tensor)) remember(inputs_, leaf);
  }
  if (is_ignored(field, options_.ignore)) {
    ignored_devices_.insert(tensor.device());
    return tensor;
  }
  if (tensor.is_meta()) {
    refuse(
        text("the batch's tensor {} is on meta, and has no values to move.\nPass a real tensor, or name its "
             "field in ignore.",
             field.empty() ? shape_text(tensor.sizes()) : std::string(field)));
  }
  const bool cast = options_.precision != Precision::fp32 && kernel_dtype(tensor.scalar_type());
  const c10::ScalarType dtype = cast ? scalar_type(dtype_of(options_.precision)) : tensor.scalar_type();
  if (tensor.device() == job_.device && tensor.scalar_type() == dtype) return tensor;
  // A copy to the CPU must have ended before the model reads it.
  return tensor.to(job_.device, dtype, !job_.device.is_cpu());
}

void PlacementGuard::note_graph() {
  for (autograd::Node* node : *autograd::get_current_graph_task_nodes_in_graph()) {
    const at::Tensor* leaf = leaf_of(node);
    if (leaf != nullptr && !parameters_.index_of(*leaf) && !accounted_.contains(id_of(*leaf)) &&
        !owner_of(*leaf)) {
      remember(leaves_, *leaf);
    }
  }
}

void PlacementGuard::check_leaves() {
  std::unordered_map<const void*, Suspect> suspects;
  for (const auto& [id, weak] : leaves_) {
    const at::Tensor leaf(weak.lock());
    if (!leaf.defined() || inputs_.contains(id) || accounted_.contains(id)) continue;
    const auto earlier = suspects_.find(id);
    if (earlier != suspects_.end() && !earlier->second.untouched(leaf)) {
      remember(accounted_, leaf);  // somebody trains it
      continue;
    }
    // Asking the model is slow, and a tensor that is new in every step is an input.
    if (first_step_ || earlier != suspects_.end()) judge_leaf(leaf, earlier != suspects_.end());
    if (!accounted_.contains(id)) suspects.emplace(id, Suspect(leaf));
  }
  suspects_ = std::move(suspects);
  leaves_.clear();
  inputs_.clear();
  saw_forward_ = first_step_ = false;
}

// LibTorch's optimizers write through `.data`, which no version counter sees. So the values count.
PlacementGuard::Suspect::Suspect(const at::Tensor& leaf)
    : leaf_(leaf.getIntrusivePtr()), gradient_(leaf.grad().getIntrusivePtr()), sum_(leaf.detach().sum()) {}

bool PlacementGuard::Suspect::untouched(const at::Tensor& leaf) const {
  return gradient_._unsafe_get_target() == leaf.grad().unsafeGetTensorImpl() &&
         sum_.equal(leaf.detach().sum());
}

void PlacementGuard::judge_leaf(const at::Tensor& leaf, bool unchanged_since_last_step) {
  const ModelSource::Claim claim = model_.claim(leaf);
  if (claim == ModelSource::Claim::in_an_optimizer) return remember(accounted_, leaf);
  for (const auto& [held, ignored] : known()) {
    if (!held.tensor.is_same(leaf)) continue;
    if (ignored) return ignore(leaf);
    // Unless it is a parameter, a tensor seen once may be an input that the model has kept.
    if (!held.is_parameter && !unchanged_since_last_step) return;
    refuse(
        text("model.{} (on {}) reaches the loss, but belongs to no engine or optimizer.\n{}", held.name,
             leaf.device().str(),
             held.holder.empty() ? "Add it to the optimizer before wrapping, or freeze it." : explain(held)));
  }
  if (claim == ModelSource::Claim::orphaned_parameter || (unchanged_since_last_step && saw_forward_)) {
    refuse(text(
        "a trainable tensor of shape {} on {} reaches the loss, but belongs to no engine or optimizer, and "
        "would never be trained.\nIf the model holds it in a plain member or container, register it with "
        "register_parameter or register_module. Otherwise freeze it, or call engine.ignore() on it.",
        shape_text(leaf.sizes()), leaf.device().str()));
  }
  if (unchanged_since_last_step) remember(accounted_, leaf);  // an input of a model that is called directly
}

std::vector<PlacementGuard::Known> PlacementGuard::known() const {
  std::vector<Known> known;
  const auto add = [&](LooseTensor held) {
    const bool ignored = is_ignored(held.name, options_.ignore);
    known.push_back({std::move(held), ignored});
  };
  const Registry registry = model_.registry(true);
  for (const NamedTensor& entry : registry.parameters) add({entry.name, entry.tensor, "", "", true});
  for (const NamedTensor& entry : registry.buffers) add({entry.name, entry.tensor, "", "", false});
  for (LooseTensor& loose : model_.loose()) add(std::move(loose));
  return known;
}

}  // namespace shardline
