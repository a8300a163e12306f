#include "engine/model/inventory.h"

#include <unordered_map>
#include <unordered_set>

#include "engine/device/kernels.h"
#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {
namespace {

std::string module_of(const std::string& name) { return name.substr(0, name.rfind('.') + 1); }

void require_movable(const Item& item, const Job& job) {
  if (item.tensor.is_meta()) {
    throw PlacementError(placement_text(
        job.team.rank(), job.device,
        text("model.{} is on meta, and has no values to move.\nMaterialise the model before wrapping "
             "it, as with to_empty() and then loading its weights.",
             item.name)));
  }
}

void require_shardable(const Item& item) {
  const at::Tensor& tensor = item.tensor;
  std::string kind;
  if (!kernel_dtype(tensor.scalar_type())) kind = text("of dtype {}", c10::toString(tensor.scalar_type()));
  if (tensor.layout() != c10::kStrided || tensor.is_nested()) kind = "not a dense tensor";
  if (tensor.key_set().has(c10::DispatchKey::Python)) kind = "a tensor subclass, such as a DTensor";
  if (!tensor.is_leaf()) kind = "computed from another tensor";
  if (!kind.empty()) {
    throw std::invalid_argument(
        text("{} is {}, which shardline cannot train. Leave it out of the optimizer.", item.name, kind));
  }
}

/// Moving such tensors into buckets would untie them in silence.
void require_no_aliases(const Inventory& inventory) {
  std::map<const std::byte*, std::pair<const Item*, bool>> starts;
  std::optional<std::pair<const Item*, const Item*>> clash;
  for (const auto* items : {&inventory.sharded, &inventory.outsiders, &inventory.buffers}) {
    for (const Item& item : *items) {
      const at::Tensor& t = item.tensor;
      if (t.numel() == 0 || t.layout() != c10::kStrided || t.key_set().has(c10::DispatchKey::Python) ||
          !t.is_non_overlapping_and_dense()) {
        continue;
      }
      const auto [at, fresh] = starts.try_emplace(View::of(t).data, &item, items == &inventory.sharded);
      if (!fresh && at->second.second) clash = {at->second.first, &item};
    }
  }
  for (auto at = starts.begin(); !clash && at != starts.end() && std::next(at) != starts.end(); ++at) {
    const auto& [item, sharded] = at->second;
    const auto& [next_start, next] = *std::next(at);
    if ((sharded || next.second) && at->first + item->tensor.nbytes() > next_start) {
      clash = {item, next.first};
    }
  }
  if (clash) {
    throw std::invalid_argument(
        text("{} and {} are different tensors on the same memory, and wrapping would untie "
             "them. Tie weights by using one parameter in both places.",
             clash->first->name, clash->second->name));
  }
}

std::string describe(std::string_view kind, const Item& item) {
  const std::vector<std::int64_t> order =
      item.tensor.layout() == c10::kStrided ? memory_order(item.tensor) : std::vector<std::int64_t>();
  return text("{} {} {} {}{}", kind, item.name, shape_text(item.tensor.sizes()),
              c10::toString(item.tensor.scalar_type()),
              std::ranges::is_sorted(order) ? "" : " laid out as " + shape_text(order));
}

std::unordered_map<const void*, std::size_t> index_groups(const std::vector<ParameterGroup>& groups) {
  std::unordered_map<const void*, std::size_t> group_of;
  for (std::size_t g = 0; g < groups.size(); ++g) {
    for (const at::Tensor& tensor : groups[g].parameters) {
      if (group_of.emplace(tensor.unsafeGetTensorImpl(), g).second) continue;
      throw std::invalid_argument(
          text("a parameter of shape {} is in the optimizer twice, and would be stepped twice. "
               "List a tied weight once.",
               shape_text(tensor.sizes())));
    }
  }
  return group_of;
}

}  // namespace

bool is_ignored(std::string_view name, const std::vector<std::string>& ignored) {
  const auto covers = [&](std::string_view path) {
    return name.starts_with(path) &&
           (name.size() == path.size() || name[path.size()] == '.' || name[path.size()] == '[');
  };
  // Messages write paths as "model.x", and users paste them.
  return std::ranges::any_of(ignored, [&](std::string_view path) {
    return !path.empty() && (covers(path) || (path.starts_with("model.") && covers(path.substr(6))));
  });
}

Inventory::Inventory(ModelSource& model, OptimizerSource& optimizer, const Options& options, const Job& job)
    : description(describe(options)) {
  const std::vector<ParameterGroup> groups = optimizer.groups();
  const auto group_of = index_groups(groups);
  for (std::size_t g = 0; g < groups.size(); ++g) {
    description.push_back(text("{} for group {}", groups[g].hyper.adam ? "Adam" : "SGD", g));
  }

  const Registry registry = model.registry(true);
  std::unordered_set<const void*> seen;
  std::unordered_set<std::string> with_statistics;
  for (const auto& [name, tensor, persistent] : registry.buffers) {
    if (name == module_of(name) + "running_mean") with_statistics.insert(module_of(name));
    if (is_ignored(name, options.ignore) || !seen.insert(tensor.unsafeGetTensorImpl()).second) continue;
    buffers.push_back({name, tensor, tensor.scalar_type(), true, persistent});
  }
  // Kernels want a normalisation's weights in the dtype of its running statistics, which stay fp32.
  const auto dtype_for = [&](const std::string& name, const at::Tensor& tensor) {
    const bool cast = options.precision != Precision::fp32 && kernel_dtype(tensor.scalar_type()) &&
                      !with_statistics.contains(module_of(name));
    return cast ? scalar_type(dtype_of(options.precision)) : tensor.scalar_type();
  };
  for (const auto& [name, tensor, persistent] : registry.parameters) {
    if (!seen.insert(tensor.unsafeGetTensorImpl()).second) continue;
    const bool trained = group_of.contains(tensor.unsafeGetTensorImpl());
    if (trained || !is_ignored(name, options.ignore)) {
      (trained ? sharded : outsiders).push_back({name, tensor, dtype_for(name, tensor)});
    }
  }
  if (sharded.empty()) {
    throw std::invalid_argument(
        "the optimizer holds none of this model's parameters. Make it from model.parameters().");
  }
  for (std::size_t g = 0; g < groups.size(); ++g) {
    for (std::size_t i = 0; i < groups[g].parameters.size(); ++i) {
      const at::Tensor& tensor = groups[g].parameters[i];
      if (seen.contains(tensor.unsafeGetTensorImpl())) continue;
      // It may meet tensors that we do not cast, so it keeps its dtype.
      sharded.push_back({text("optimizer.param_groups[{}][{}]", g, i), tensor, tensor.scalar_type(), false});
    }
  }

  for (const Item& item : sharded) {
    require_movable(item, job);
    require_shardable(item);
    description.push_back(text("{}, {} in group {}", describe("parameter", item),
                               item.tensor.requires_grad() ? "trainable" : "frozen",
                               group_of.at(item.tensor.unsafeGetTensorImpl())));
  }
  for (const auto* items : {&outsiders, &buffers}) {
    for (const Item& item : *items) {
      require_movable(item, job);
      description.push_back(describe(items == &buffers ? "buffer" : "parameter", item));
    }
  }
  require_no_aliases(*this);
  for (const PriorState& state : optimizer.state()) {
    description.push_back(text("optimizer state of {} steps", state.steps));
  }
}

std::vector<TensorSpec> Inventory::specs() const {
  std::vector<TensorSpec> specs;
  specs.reserve(sharded.size());
  for (const Item& item : sharded) {
    specs.push_back(
        {item.tensor.numel(), kernel_dtype(item.dtype).value_or(DType::f32), !item.tensor.requires_grad()});
  }
  return specs;
}

void Inventory::compare(const Job& job, double timeout) const {
  // Only a digest travels at first: a description is long, and there may be thousands of ranks.
  const Call call{"ShardedEngine()", timeout};
  const int other =
      job.team.reduce(call, {.digest = std::hash<std::string>()(to_wire(description))}).dissenter;
  if (other < 0) return;
  const std::vector<std::string> first = job.team.broadcast(call, description);
  const std::vector<std::string> differing = job.team.broadcast(call, description, other);
  const auto [ours, theirs] = std::ranges::mismatch(first, differing);
  throw RankError(
      text("RankError on rank {}: the ranks wrap different things. Rank 0 has {}, where rank {} has {}.\n"
           "Build the same model, optimizer and options on every rank.",
           job.team.rank(), ours == first.end() ? "nothing more" : *ours, other,
           theirs == differing.end() ? "nothing more" : *theirs));
}

}  // namespace shardline
