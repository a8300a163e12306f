#include "engine/guard/placement_guard.h"

#include "engine/backward/leaf_hooks.h"
#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {
namespace {

bool same_tensors(const std::vector<NamedTensor>& a, const std::vector<NamedTensor>& b) {
  return std::ranges::equal(a, b, [](const auto& x, const auto& y) { return x.tensor.is_same(y.tensor); });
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
                               const ParameterTable& parameters, const Options& options, const Job& job,
                               std::function<bool(const at::Tensor&)> is_optimized)
    : model_(model),
      parameters_(parameters),
      options_(options),
      job_(job),
      is_optimized_(std::move(is_optimized)),
      registry_(model.registry(true)) {
  for (const Item& item : inventory.unmanaged) accounted_.insert(item.tensor);
  check_membership();
}

void PlacementGuard::refuse(std::string_view message) const {
  throw PlacementError(placement_text(job_.team.rank(), job_.device, message));
}

bool PlacementGuard::is_accounted_for(const at::Tensor& tensor) const {
  return parameters_.index_of(tensor) || accounted_.contains(tensor) || owner_of(tensor);
}

void PlacementGuard::ignore(const at::Tensor& tensor) {
  accounted_.insert(tensor);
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
      const bool untrained =
          entry.tensor.requires_grad() && !is_accounted_for(entry.tensor) && !is_optimized_(entry.tensor);
      if (untrained && added.empty()) added = entry.name;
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
    refuse(text(
        "model.{} was added or replaced after wrapping, and would never be trained.\n{} A new layer can also "
        "join the optimizer, with add_param_group.",
        added, kFix));
  }
  for (const NamedTensor& entry : registry_.buffers) {
    if (!is_ignored(entry.name, options_.ignore)) unsharded_.push_back(entry);
  }
}

void PlacementGuard::check() {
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
  }
  for (const NamedTensor& entry : unsharded_) require_device(entry.name, entry.tensor);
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
