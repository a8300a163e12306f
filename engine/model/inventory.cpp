#include "engine/model/inventory.h"

#include <unordered_map>
#include <unordered_set>

#include "engine/device/kernels.h"
#include "engine/model/aliases.h"
#include "engine/model/packable.h"
#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {
namespace {

std::string module_of(const std::string& name) { return name.substr(0, name.rfind('.') + 1); }

void require_movable(const Item& item, const Options& options, const Job& job) {
  if (item.tensor.is_meta() && options.weights.empty() && !options.init) {
    throw PlacementError(placement_text(
        job.team.rank(), job.device,
        text("model.{} is on meta, and has no values to move.\nPass weights, the files to fill the model "
             "from, or init, to train from scratch.",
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

void require_narrowable(const Item& item, const Options& options) {
  if (item.dtype != c10::kDouble || (options.state_bits == 32 && options.gradient_bits == 32)) return;
  throw std::invalid_argument(
      text("{} is float64, and {} would round away what that is for. Leave the option out, or train in "
           "another precision.",
           item.name, options.state_bits == 8 ? "state_bits=8" : "gradient_bits=16"));
}

void require_no_aliases(const Inventory& inventory) {
  std::vector<NamedTensor> moving;
  std::vector<NamedTensor> staying;
  for (const auto* items : {&inventory.sharded, &inventory.unmanaged, &inventory.buffers}) {
    for (const Item& item : *items) {
      (items == &inventory.sharded ? moving : staying).push_back({item.name, item.tensor});
    }
  }
  if (const auto tied = find_aliases(moving, staying)) {
    throw std::invalid_argument(
        text("{} and {} are different tensors on the same memory, and wrapping would untie "
             "them. Tie weights by using one parameter in both places.",
             tied->first, tied->second));
  }
}

void mark_local(const Registry& registry, const std::vector<std::string>& paths, Inventory& inventory) {
  if (paths.empty()) return;
  std::vector<NamedTensor> all = registry.parameters;
  all.insert(all.end(), registry.buffers.begin(), registry.buffers.end());
  for (const std::string& path : paths) {
    if (std::ranges::any_of(all, [&](const NamedTensor& each) { return is_ignored(each.name, {path}); }))
      continue;
    throw std::invalid_argument(
        text("rank_local has \"{}\", and the model has no parameter or buffer there. Use a path of "
             "named_modules().",
             path));
  }
  std::unordered_map<const void*, std::string> first_names;
  for (const NamedTensor& each : all) {
    const std::string& first =
        first_names.emplace(each.tensor.unsafeGetTensorImpl(), each.name).first->second;
    if (is_ignored(first, paths) == is_ignored(each.name, paths)) continue;
    throw std::invalid_argument(
        text("{} and {} are tied, and only one of them is in rank_local. List both or neither.", first,
             each.name));
  }
  for (auto* items : {&inventory.sharded, &inventory.unmanaged, &inventory.buffers}) {
    for (Item& item : *items) item.local = is_ignored(item.name, paths);
  }
}

std::string line_for(std::string_view kind, const Item& item) {
  const std::vector<std::int64_t> order =
      item.tensor.layout() == c10::kStrided ? memory_order(item.tensor) : std::vector<std::int64_t>();
  return text("{} {} {} {}{}", kind, item.name, shape_text(item.tensor.sizes()),
              c10::toString(item.tensor.scalar_type()),
              std::ranges::is_sorted(order) ? "" : " laid out as " + shape_text(order));
}

/// Where the optimizers hold a parameter.
struct Place {
  int optimizer;
  std::size_t group;
  std::string name;  ///< For one that is not in the model.
};

/// Sorts the tensors, and writes a line for each thing that the ranks must agree on.
class Survey {
 public:
  Survey(ModelSource& model, const OptimizerSources& optimizers, const Options& options)
      : lines(describe(options)) {
    for (int o = 0; o < std::ssize(optimizers); ++o) read_optimizer(*optimizers[o], o, options);
    const Registry registry = model.registry(true);
    packings_ = packable_weights(registry, model, options);
    for (const auto& optimizer : optimizers) {
      if (packings_.empty()) break;
      for (const ParameterState& state : optimizer->state())
        packings_.erase(state.parameter.unsafeGetTensorImpl());
    }
    sort_tensors(registry, options, model.never_cast(options.precision), model.quantised_parts());
    mark_local(registry, options.rank_local, inventory);
    for (const Item& item : inventory.sharded) {
      require_shardable(item);
      require_narrowable(item, options);
      const Place& place = places_.at(item.tensor.unsafeGetTensorImpl());
      lines.push_back(text("{}, {} in group {}{}", line_for("parameter", item),
                           item.tensor.requires_grad() ? "trainable" : "frozen", place.group,
                           place.optimizer > 0 ? text(" of optimizer {}", place.optimizer) : ""));
    }
    for (const auto* items : {&inventory.unmanaged, &inventory.buffers}) {
      for (const Item& item : *items) {
        lines.push_back(line_for(items == &inventory.buffers ? "buffer"
                                 : item.packing              ? "packed parameter"
                                                             : "parameter",
                                 item));
      }
    }
    require_no_aliases(inventory);
    for (int o = 0; o < std::ssize(optimizers); ++o) check_state(*optimizers[o], o);
  }

  Inventory inventory;
  std::vector<std::string> lines;

 private:
  void read_optimizer(OptimizerSource& optimizer, int index, const Options& options) {
    const Rule rule = optimizer.rule();
    if (options.state_bits == 8 && rule != Rule::fused) {
      throw std::invalid_argument(text(
          "state_bits=8 needs the fused rule, which only torch's Adam, AdamW and SGD have, and only without "
          "amsgrad. This {} runs {}. "
          "Use torch's own class, which under Trainer is optim=\"adamw_torch\", or leave state_bits out.",
          optimizer.name(), name_of(rule)));
    }
    const std::vector<ParameterGroup>& groups = groups_.emplace_back(optimizer.groups());
    for (std::size_t g = 0; g < groups.size(); ++g) {
      lines.push_back(text("{} ({}) for group {}", optimizer.name(), name_of(rule), g));
      for (std::size_t i = 0; i < groups[g].parameters.size(); ++i) {
        const at::Tensor& tensor = groups[g].parameters[i];
        const std::string name =
            text("{}.param_groups[{}][{}]", index == 0 ? "optimizer" : text("optimizers[{}]", index), g, i);
        const auto [earlier, fresh] = places_.emplace(tensor.unsafeGetTensorImpl(), Place{index, g, name});
        if (fresh) continue;
        throw std::invalid_argument(
            text("a parameter of shape {} is in the optimizer twice, as {} and {}, and would be "
                 "stepped twice. List a tied weight once.",
                 shape_text(tensor.sizes()), earlier->second.name, name));
      }
    }
  }

  void sort_tensors(const Registry& registry, const Options& options, const std::vector<std::string>& wide,
                    const std::vector<std::string>& parts) {
    const std::unordered_set<std::string> quantised(parts.begin(), parts.end());
    const std::unordered_set<std::string> never_cast(wide.begin(), wide.end());
    std::unordered_set<const void*> seen;
    std::unordered_set<std::string> with_statistics;
    for (const auto& [name, tensor, persistent] : registry.buffers) {
      if (name == module_of(name) + "running_mean") with_statistics.insert(module_of(name));
      if (is_ignored(name, options.ignore) || !seen.insert(tensor.unsafeGetTensorImpl()).second) continue;
      inventory.buffers.push_back({name, tensor, tensor.scalar_type(), true, persistent});
    }
    // Kernels want a normalisation's weights in the dtype of its running statistics, which stay fp32.
    const auto dtype_for = [&](const std::string& name, const at::Tensor& tensor) {
      const bool cast = options.precision != Precision::fp32 && kernel_dtype(tensor.scalar_type()) &&
                        !with_statistics.contains(module_of(name)) && !never_cast.contains(name) &&
                        !quantised.contains(name) && !is_ignored(name, options.ignore);
      return cast ? scalar_type(dtype_of(options.precision)) : tensor.scalar_type();
    };
    for (const auto& [name, tensor, persistent] : registry.parameters) {
      if (!seen.insert(tensor.unsafeGetTensorImpl()).second) continue;
      const auto place = places_.find(tensor.unsafeGetTensorImpl());
      const Packing& packing = packings_[tensor.unsafeGetTensorImpl()];
      if (place != places_.end() && !packing && (tensor.requires_grad() || !quantised.contains(name))) {
        inventory.sharded.push_back(
            {name, tensor, dtype_for(name, tensor), true, true, place->second.optimizer});
        continue;
      }
      if (place != places_.end()) inventory.dormant.push_back(tensor);
      if (!is_ignored(name, options.ignore))
        inventory.unmanaged.push_back(
            {.name = name, .tensor = tensor, .dtype = dtype_for(name, tensor), .packing = packing});
    }
    if (inventory.sharded.empty() && !groups_.empty()) {
      throw std::invalid_argument(
          inventory.dormant.empty()
              ? "the optimizer holds none of this model's parameters. Make it from model.parameters()."
              : "all of the optimizer's parameters are frozen and quantised. Add an adapter, or pass no "
                "optimizer.");
    }
    for (const std::vector<ParameterGroup>& groups : groups_) {
      for (const ParameterGroup& group : groups) {
        for (const at::Tensor& tensor : group.parameters) {
          if (seen.contains(tensor.unsafeGetTensorImpl()) || is_frozen_subclass(tensor)) continue;
          const Place& place = places_.at(tensor.unsafeGetTensorImpl());
          // It may meet tensors that we do not cast, so it keeps its dtype.
          inventory.sharded.push_back(
              {place.name, tensor, tensor.scalar_type(), false, true, place.optimizer});
        }
      }
    }
  }

  void check_state(OptimizerSource& optimizer, int index) {
    std::unordered_map<const void*, StateLayout> states;
    for (const ParameterState& state : optimizer.state())
      states[state.parameter.unsafeGetTensorImpl()] = state.layout();
    for (const Item& item : inventory.sharded) {
      const auto state = states.find(item.tensor.unsafeGetTensorImpl());
      if (state == states.end() || item.optimizer != index) continue;
      const kernels::Hyper& hyper = groups_[index][places_.at(state->first).group].hyper;
      require_state_fits(optimizer.rule(), hyper, item.name, item.tensor.sizes(), state->second);
      lines.push_back(text("optimizer state of {} steps for {}", state->second.steps, item.name));
    }
  }

  std::vector<std::vector<ParameterGroup>> groups_;
  std::unordered_map<const void*, Place> places_;
  std::unordered_map<const void*, Packing> packings_;
};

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

Inventory Inventory::without_optimizers(ModelSource& model, const Options& options) {
  return std::move(Survey(model, {}, options).inventory);
}

ModelTensors Inventory::tensors(bool guesses) const {
  ModelTensors all;
  for (const Item& item : buffers) all.whole_bytes += item.bytes();
  for (const auto* items : {&sharded, &unmanaged}) {
    for (const Item& item : *items) {
      const std::optional<DType> dtype = kernel_dtype(item.dtype);
      const std::size_t layer = layer_of(item.name);
      if (dtype && item.tensor.requires_grad()) {
        all.trained.push_back(
            {.count = item.tensor.numel(), .dtype = *dtype, .local = item.local, .layer = layer});
      } else if (dtype && (item.packing || (guesses && suits_packing(item.name, item.tensor.sizes())))) {
        all.packable.push_back({.count = item.tensor.numel(), .dtype = *dtype, .layer = layer});
      } else {
        all.frozen.push_back({.count = item.bytes(), .dtype = DType::byte, .layer = layer});
      }
    }
  }
  return all;
}

Inventory Inventory::take(ModelSource& model, const OptimizerSources& optimizers, const Options& options,
                          const Job& job, const std::string& call_name,
                          const std::function<void()>& also_check) {
  const Call call{call_name, options.timeout > 0 ? options.timeout : Options().timeout};
  std::optional<Survey> survey;
  // Only a digest travels at first: the lines are long, and there may be thousands of ranks.
  const int other =
      job.team
          .reduce_together(call,
                           [&] {
                             validate(options);
                             const Inventory& found = survey.emplace(model, optimizers, options).inventory;
                             for (const auto* items : {&found.sharded, &found.unmanaged, &found.buffers}) {
                               for (const Item& item : *items) require_movable(item, options, job);
                             }
                             also_check();
                             return Report{.digest = std::hash<std::string>()(to_wire(survey->lines))};
                           })
          .dissenter;
  if (other < 0) return std::move(survey->inventory);
  const std::vector<std::string> first = job.team.broadcast(call, survey->lines);
  const std::vector<std::string> differing = job.team.broadcast(call, survey->lines, other);
  const auto [ours, theirs] = std::ranges::mismatch(first, differing);
  throw RankError(
      text("RankError on rank {}: the ranks wrap different things. Rank 0 has {}, where rank {} has {}.\n"
           "Build the same model, optimizer and options on every rank.",
           job.team.rank(), ours == first.end() ? "nothing more" : *ours, other,
           theirs == differing.end() ? "nothing more" : *theirs));
}

}  // namespace shardline
