#include "engine/cli/model_size.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "engine/checkpoint/json.h"
#include "engine/checkpoint/state_dict.h"
#include "engine/cli/flags.h"
#include "engine/model/packable.h"
#include "engine/plan/plan.h"
#include "engine/util/environment.h"
#include "engine/util/paths.h"
#include "engine/util/text.h"

namespace shardline {
namespace {

/// Autograd keeps the gradient of a tied weight's last use until it has that of the first, and then
/// makes their sum.
constexpr std::int64_t kTiedGradients = 3;
constexpr std::string_view kAdapterConfig = "adapter_config.json";

bool is_embedding(const std::string& name) {
  return name.find("embed") != std::string::npos || name.ends_with("wte.weight") ||
         name.ends_with("shared.weight");
}

/// Transformers stores a tied embedding once and leaves no mark, so a model's embedding is taken as
/// tied unless it has an output layer of the same shape.
bool may_be_tied(const std::string& name, const LazyTensor& tensor, const StateDict& state) {
  return is_embedding(name) &&
         std::ranges::count(std::views::values(state.tensors), tensor.shape, &LazyTensor::shape) == 1;
}

/// The causal masks that older files of GPT-2 and its kind hold.
bool is_mask(const std::string& name, const LazyTensor& tensor) {
  return name.ends_with(".masked_bias") || (name.ends_with(".bias") && tensor.shape.size() == 4 &&
                                            tensor.shape[0] == 1 && tensor.shape[1] == 1);
}

/// Gives each of bitsandbytes' 4-bit weights its number of elements, and drops the tensors that describe it.
void unpack_sizes(StateDict& state) {
  for (auto at = state.tensors.begin(); at != state.tensors.end(); ++at) {
    if (!state.tensors.contains(at->first + ".absmax")) continue;
    at->second = {c10::kBFloat16, {2 * at->second.bytes()}, {}};
    state.tensors.erase(state.tensors.lower_bound(at->first + '.'),
                        state.tensors.lower_bound(at->first + '/'));
  }
}

ModelSize size_in(const std::filesystem::path& source) {
  const StateDict state = read_state_dict(source, {.verify = false, .whole_model = true});
  for (const std::string& scale : state.scales()) {
    const auto weight = state.tensors.find(scale.substr(0, scale.rfind('.')) + ".weight");
    if (scale.ends_with(".absmax") || (weight != state.tensors.end() && weight->second.dtype != c10::kByte))
      continue;
    throw FileError(source, text("is packed in a way that hides its number of parameters, as beside {}. Give "
                                 "that number, or the unquantised model's files.",
                                 shortened(scale)));
  }
  ModelSize size = ModelSize::of(state);
  if (size.parameters.empty()) throw FileError(source, "holds no floating-point tensor.");
  return size;
}

/// The model that the adapter in `folder` is for: a path, or an id that is in the hub's cache.
std::filesystem::path base_of(const std::filesystem::path& folder) {
  const std::filesystem::path config = folder / kAdapterConfig;
  std::string base;
  as_json_file(config, [&] {
    const json named = object_of(parse_json(read_json_text(config))).value("base_model_name_or_path", json());
    base = named.is_string() ? named.get<std::string>() : "";
  });
  const std::string home = process_variable("HF_HOME").value_or(
      process_variable("XDG_CACHE_HOME").value_or("~/.cache") + "/huggingface");
  const std::filesystem::path cache = source_path(process_variable("HF_HUB_CACHE").value_or(home + "/hub"));
  for (const auto& place :
       {std::filesystem::path(base), cache / ("models--" + joined(split_at(base, '/'), "--"))}) {
    if (!base.empty() && exists_now(place)) return place;
  }
  throw FileError(folder, text("is an adapter, and its base model '{}' is not on this machine. Give the base "
                               "model's size as --params, and --trainable {}.",
                               shortened(base), size_in(folder).count()));
}

}  // namespace

ModelSize ModelSize::parse(const std::string& typed) {
  const bool is_path = typed.find('/') != std::string::npos || typed.ends_with(".safetensors") ||
                       typed.ends_with(".json") || typed.starts_with('~');
  std::error_code ignored;
  try {
    // A count wins over a folder of the same name, such as 7B. That folder is 7B/.
    if (!is_path && !std::filesystem::is_regular_file(typed, ignored))
      return {.parameters = {{.count = parse_count("--params", typed)}}};
  } catch (const std::invalid_argument&) {
    if (!exists_now(typed)) throw;
  }
  const std::filesystem::path source = source_path(typed);
  ModelSize size = size_in(source);
  if (!exists_now(source / kAdapterConfig) || exists_now(source / kModelFileName)) return size;
  const ModelSize base = size_in(base_of(source));
  size.in_adapter = size.count();
  size.parameters.insert(size.parameters.end(), base.parameters.begin(), base.parameters.end());
  size.other_bytes += base.other_bytes;
  return size;
}

ModelSize ModelSize::of(StateDict state) {
  constexpr std::int64_t kMostInAll = std::int64_t{1} << 56;  // keeps the sums below from overflowing
  ModelSize size;
  std::int64_t bytes = 0;
  const std::pair<const std::string, LazyTensor>* largest = nullptr;
  unpack_sizes(state);
  const std::vector<std::string> scales = state.scales();
  for (const std::string& scale : scales) state.tensors.at(scale).is_buffer = true;
  for (const auto& entry : state.tensors) {
    const LazyTensor& tensor = entry.second;
    if (is_mask(entry.first, tensor)) continue;
    bytes += tensor.bytes();
    if (bytes > kMostInAll) throw Error("the model is over the limit of 2^56 bytes.");
    const bool scaled = tensor.dtype == c10::kChar && !scales.empty();
    const bool trainable = !tensor.is_buffer && (scaled || c10::isFloatingType(tensor.dtype)) &&
                           tensor.dtype != c10::ScalarType::Float4_e2m1fn_x2;
    const std::int64_t elements = element_count(tensor.shape);
    if (!trainable) {
      if (tensor.tied_to.empty()) size.other_bytes += tensor.bytes();
    } else if (!tensor.tied_to.empty()) {
      size.largest_gradient = std::max(size.largest_gradient, kTiedGradients * elements);
    } else {
      if (largest == nullptr || elements > element_count(largest->second.shape)) largest = &entry;
      // A 4-bit file has lost its shapes.
      const bool was_packed = tensor.shape.size() == 1 && !tensor.read && tensor.digests.empty();
      const bool packable =
          was_packed || (suits_packing(entry.first, tensor.shape) && !is_embedding(entry.first));
      size.parameters.push_back({elements, packable, layer_of(entry.first)});
    }
  }
  if (largest == nullptr) return size;
  const std::int64_t copies = may_be_tied(largest->first, largest->second, state) ? kTiedGradients : 1;
  size.largest_gradient = std::max(size.largest_gradient, copies * element_count(largest->second.shape));
  return size;
}

std::int64_t ModelSize::count() const {
  return std::transform_reduce(parameters.begin(), parameters.end(), std::int64_t{0}, std::plus(),
                               std::mem_fn(&Parameter::count));
}

Footprint ModelSize::footprint(const EstimateOptions& options) const {
  estimate(count(), options);  // refuses what is past its limits
  const DType dtype = dtype_of(options.precision);
  // Which tensors are trained is not known, so the same share of each is taken to be.
  std::vector<TensorSpec> trained;
  std::vector<TensorSpec> frozen;
  std::vector<TensorSpec> stored;
  std::int64_t trained_count = 0;
  for (const auto& [elements, packable, layer] : parameters) {
    trained.push_back({std::llround(static_cast<double>(elements) * options.trainable), dtype});
    frozen.push_back(
        frozen_spec(elements - trained.back().count, dtype, packable ? options.quantize : Quantize::none));
    stored.push_back(
        {.count = trained.back().bytes() + frozen.back().bytes(), .dtype = DType::byte, .layer = layer});
    trained_count += trained.back().count;
  }
  const Plan plan(trained, options.ranks, options.bucket_bytes, ShardFormat::of(options));
  const std::int64_t largest_unit = largest_gradient > 0 ? largest_unit_bytes(stored) : 0;
  Footprint result{estimate(plan, Plan(frozen, 1, options.bucket_bytes), largest_unit, options), 0,
                   traffic_bytes(plan)};
  result.held.parameters += other_bytes;
  result.held.total += other_bytes;
  const std::int64_t largest =
      options.trainable < 1 ? std::min(largest_gradient, trained_count) : largest_gradient;
  result.backward = largest * kernels::size_of(dtype);
  return result;
}

}  // namespace shardline
