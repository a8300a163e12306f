#include "engine/checkpoint/weights.h"

#include <ranges>
#include <set>

#include "engine/checkpoint/background.h"
#include "engine/checkpoint/crc32c.h"
#include "engine/checkpoint/json.h"
#include "engine/util/failure.h"
#include "engine/util/paths.h"
#include "engine/util/text.h"
#include "engine/weights/packing.h"

namespace shardline {
namespace {

LazyTensor lazy_view(const std::string& name, const at::Tensor& tensor) {
  require_storable(name, tensor);
  return {tensor.scalar_type(), tensor.sizes().vec(), [tensor] { return tensor; }};
}

void require_unquantised(const StateDict& state, const std::vector<NamedTensor>& targets,
                         const std::filesystem::path& source) {
  std::set<std::string> names;
  for (const NamedTensor& target : targets) names.insert(target.name);
  for (const std::string& scale : state.scales()) {
    if (names.contains(scale)) continue;
    throw FileError(source, text("is quantised, and this model has no place for its scales, such as {}. Give "
                                 "the unquantised model's files, or load these with from_pretrained.",
                                 shortened(scale)));
  }
}

void require_equal_ties(const StateDict& state, const std::vector<NamedTensor>& targets,
                        const std::filesystem::path& source) {
  std::unordered_map<const void*, std::string> first_names;
  for (const NamedTensor& target : targets) {
    const auto stored = state.tensors.find(target.name);
    if (stored == state.tensors.end() || !stored->second.read) continue;
    const auto [first, fresh] = first_names.emplace(target.tensor.unsafeGetTensorImpl(), target.name);
    if (fresh || stored->second.tied_to == first->second) continue;
    const c10::ScalarType dtype = target.tensor.scalar_type();
    if (digest_as(dtype, stored->second.read()) == digest_as(dtype, state.tensors.at(first->second).read()))
      continue;
    throw FileError(source, text("has different values for {0} and {1}, which are one tensor in this model. "
                                 "Give {1} a parameter of its own before you make the optimizer.",
                                 first->second, target.name));
  }
}

void require_convertible(const LazyTensor& stored, const NamedTensor& target,
                         const std::filesystem::path& source) {
  const c10::ScalarType dtype = target.tensor.scalar_type();
  if (!stored.unknown_dtype.empty()) {
    throw FileError(source, text("holds {} in the dtype {}, which torch lacks. Convert the file first.",
                                 target.name, stored.unknown_dtype));
  }
  constexpr auto kPacked = c10::ScalarType::Float4_e2m1fn_x2;
  if (stored.dtype != dtype && (stored.dtype == kPacked || dtype == kPacked)) {
    throw FileError(source, text("holds {} as {}, which torch cannot convert to {}.", target.name,
                                 dtype_name(stored.dtype), dtype_name(dtype)));
  }
}

}  // namespace

std::vector<NamedTensor> persistent_tensors(const Registry& registry) {
  std::vector<NamedTensor> all = registry.parameters;
  std::ranges::copy_if(registry.buffers, std::back_inserter(all), &NamedTensor::persistent);
  return all;
}

LoadedWeights match_weights(StateDict& state, const std::vector<NamedTensor>& targets,
                            const std::filesystem::path& source, const WeightsRequest& request) {
  LoadedWeights result;
  for (const std::string& key : request.module_state_keys) {
    if (auto payload = state.take_module_state(key)) result.module_states[key] = std::move(*payload);
  }
  require_unquantised(state, targets, source);

  Shapes ours;
  Shapes theirs;
  std::set<const void*> supplied;
  for (const NamedTensor& target : targets) {
    if (!target.tensor.is_meta()) require_storable(target.name, target.tensor);
    const auto found = state.tensors.find(target.name);
    if (found == state.tensors.end()) continue;
    require_convertible(found->second, target, source);
    ours[target.name] = target.tensor.sizes().vec();
    theirs[target.name] = found->second.shape;
    if (found->second.read || (!target.tensor.is_meta() && is_base_of(target.tensor, found->second))) {
      supplied.insert(target.tensor.unsafeGetTensorImpl());
    } else if (request.strict && ours[target.name] == theirs[target.name]) {
      throw other_frozen_weight(source, target.name, target.tensor, found->second.dtype);
    }
  }
  // A tied weight is not missing if it is stored under any of its names.
  for (const NamedTensor& target : targets) {
    if (!supplied.contains(target.tensor.unsafeGetTensorImpl())) result.missing_keys.push_back(target.name);
  }
  for (const std::string& name : std::views::keys(state.tensors)) {
    if (!ours.contains(name)) result.unexpected_keys.push_back(name);
  }
  std::ranges::copy(std::views::keys(state.module_json), std::back_inserter(result.unexpected_keys));
  require_same_shapes(ours, theirs, source);
  require_equal_ties(state, targets, source);
  if (request.strict) {
    for (const std::string& name : result.missing_keys) ours[name];
    for (const std::string& name : result.unexpected_keys) theirs[name];
    require_same_shapes(
        ours, theirs, source,
        "Build the model as it was when saved, or turn strict off to load the names that match.");
  }
  std::ranges::copy_if(request.module_state_keys, std::back_inserter(result.missing_keys),
                       [&](const std::string& key) { return !result.module_states.contains(key); });
  return result;
}

void as_checkpoint_error(std::string_view where, const std::function<void()>& work) {
  try {
    work();
  } catch (const RankError&) {
    throw;
  } catch (const std::exception&) {
    std::throw_with_nested(
        CheckpointError(text("CheckpointError{}: {}", where, valid_utf8(Failure::current().message))));
  }
}

void require_storable(const std::string& name, const at::Tensor& tensor) {
  if (!tensor.defined()) throw Error(text("{} is an undefined tensor.", name));
  if (tensor.is_meta())
    throw Error(
        text("{} is on the meta device, so it has no values. Give it memory first, or wrap it with weights.",
             name));
  if (tensor.layout() != c10::kStrided || tensor.is_nested() ||
      tensor.key_set().has(c10::DispatchKey::Python) || dtype_name(tensor.scalar_type()).empty()) {
    throw Error(
        text("{} is not a dense tensor of a dtype that safetensors has. Convert it, or if it is a "
             "buffer, register it with persistent=False.",
             name));
  }
}

void require_same_shapes(const Shapes& model, const Shapes& stored, const std::filesystem::path& source,
                         std::string_view fix) {
  std::vector<std::string> problems;
  for (const auto& [name, shape] : model) {
    const auto found = stored.find(name);
    if (found == stored.end()) {
      problems.push_back(text("it lacks {}", name));
    } else if (found->second != shape) {
      problems.push_back(
          text("{} is {} there and {} here", name, shape_text(found->second), shape_text(shape)));
    }
  }
  for (const auto& [name, shape] : stored) {
    if (!model.contains(name)) problems.push_back(text("this model has no {}", shortened(name)));
  }
  if (problems.empty()) return;
  const std::size_t count = problems.size();
  problems.resize(std::min<std::size_t>(count, 4));
  throw FileError(source,
                  text("is of another model: {}{}. {}", joined(problems, "; "),
                       count > problems.size() ? text("; and {} more", count - problems.size()) : "", fix));
}

std::vector<c10::ScalarType> digest_dtypes(c10::ScalarType own) {
  if (own != c10::kFloat && own != c10::kDouble) return {own};
  return {own, c10::kBFloat16, c10::kHalf};
}

std::uint32_t digest_as(c10::ScalarType dtype, const at::Tensor& tensor) {
  const OutgoingTensor cast{"", dtype, tensor.sizes().vec(),
                            producer_of([&] { return tensor; }, row_major(tensor.dim()))};
  std::uint32_t crc = 0;
  cast.stream([&](std::string_view bytes) { crc = crc32c(bytes, crc); });
  return crc;
}

bool matches(const at::Tensor& tensor, c10::ScalarType saved_dtype, const Digests& digests) {
  const bool has_own = digests.contains(std::string(dtype_name(tensor.scalar_type())));
  const c10::ScalarType dtype = has_own ? tensor.scalar_type() : saved_dtype;
  const auto saved = digests.find(std::string(dtype_name(dtype)));
  return saved != digests.end() && saved->second == digest_as(dtype, tensor);
}

bool is_base_of(const at::Tensor& tensor, const LazyTensor& left_out) {
  const auto is_same = [&](const at::Tensor& values) {
    return matches(values, left_out.dtype, left_out.digests);
  };
  if (is_same(tensor)) return true;
  // The run's model may have had fewer bits than the files that filled it.
  return left_out.packing && tensor.sizes() == left_out.shape &&
         (is_same(rounded(tensor, left_out.packing)) ||
          is_same(rounded(tensor.to(left_out.dtype), left_out.packing)));
}

FileError other_frozen_weight(const std::filesystem::path& source, const std::string& name,
                              const at::Tensor& tensor, c10::ScalarType saved_dtype) {
  const std::string dtypes = tensor.scalar_type() == saved_dtype
                                 ? ""
                                 : text(" It was {} there, and is {} here.", dtype_name(saved_dtype),
                                        dtype_name(tensor.scalar_type()));
  return {source, text("was saved without its frozen weights, and this model's {} is not the one that was "
                       "trained on.{} Load the same base weights into the model first.",
                       name, dtypes)};
}

StateDict state_dict_of(const Registry& registry, const ModuleStates& module_states) {
  StateDict state;
  state.as_in_memory = true;
  std::map<const void*, std::string> first_names;
  const std::vector<NamedTensor> all = persistent_tensors(registry);
  for (std::size_t i = 0; i < all.size(); ++i) {
    LazyTensor& tensor = state.tensors[all[i].name] = lazy_view(all[i].name, all[i].tensor);
    tensor.is_buffer = i >= registry.parameters.size();
    const auto [first, fresh] = first_names.emplace(all[i].tensor.unsafeGetTensorImpl(), all[i].name);
    if (!fresh) tensor.tied_to = first->second;
  }
  for (const auto& [key, payload] : module_states) {
    std::map<std::string, LazyTensor> parts;
    for (const auto& [name, tensor] : payload.tensors) parts[name] = lazy_view(key, tensor);
    state.add_module_state(key, payload.json, parts);
  }
  return state;
}

LoadedWeights read_weights(const Registry& registry, const std::filesystem::path& source,
                           const WeightsRequest& request) {
  LoadedWeights result;
  as_checkpoint_error("", [&] {
    BackgroundSave::join_all();
    const std::filesystem::path path = source_path(source);
    StateDict state = request.open ? request.open() : read_state_dict(path);
    const std::vector<NamedTensor> targets = persistent_tensors(registry);
    for (const NamedTensor& target : targets) require_storable(target.name, target.tensor);
    result = match_weights(state, targets, path, request);
    const at::NoGradGuard plain;
    for (const NamedTensor& target : targets) {
      const auto found = state.tensors.find(target.name);
      if (found != state.tensors.end() && found->second.read) target.tensor.copy_(found->second.read());
    }
  });
  return result;
}

}  // namespace shardline
