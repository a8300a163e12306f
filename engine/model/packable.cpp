#include "engine/model/packable.h"

#include <unordered_set>

#include "engine/model/inventory.h"
#include "engine/util/text.h"

namespace shardline {
namespace {

bool is_frozen_and_plain(const at::Tensor& tensor) {
  return !tensor.requires_grad() && tensor.layout() == c10::kStrided && !tensor.is_nested() &&
         !tensor.key_set().has(c10::DispatchKey::Python) &&
         kernel_dtype(tensor.scalar_type()).value_or(DType::f64) != DType::f64;
}

}  // namespace

std::vector<std::string> names_matching(const std::vector<std::string>& names, const std::string& path) {
  std::vector<std::string> found;
  std::ranges::copy_if(names, std::back_inserter(found),
                       [&](const auto& name) { return is_ignored(name, {path}); });
  if (!found.empty()) return found;
  std::ranges::copy_if(names, std::back_inserter(found), [&](const auto& name) {
    return ("." + name + ".").find("." + path + ".") != std::string::npos;
  });
  return found;
}

bool suits_packing(const std::string& name, c10::IntArrayRef sizes) {
  constexpr std::int64_t kFewestElements = 4096;
  constexpr std::int64_t kNarrowest = 32;
  // Beyond two dimensions, a one marks a table of positions or a depthwise convolution.
  if (sizes.size() < 2 || c10::multiply_integers(sizes) < kFewestElements ||
      std::min(sizes[0], sizes[1]) < (sizes.size() == 2 ? kNarrowest : 2))
    return false;
  const std::vector<std::string> path = split_at("." + name, '.');
  const std::string& module = path[path.size() - 2];
  const auto is_called = [&](const char* word) {
    return (module + "." + path.back()).find(word) != std::string::npos;
  };
  // A router has fewer outputs than inputs. The gate of a feed-forward layer has more.
  return !(std::ranges::count(path, "gate") > 0 && sizes[0] < sizes[1]) &&
         name.find("lora_") == std::string::npos &&
         std::ranges::none_of(std::array{"bias", "embed", "lm_head", "router"}, is_called);
}

std::unordered_map<const void*, Packing> packable_weights(const Registry& registry, ModelSource& model,
                                                          const Options& options) {
  if (options.quantize == Quantize::none) return {};
  const PackingHints hints = model.packing_hints();
  std::unordered_set<std::string> exempt(hints.exempt.begin(), hints.exempt.end());
  const std::unordered_set<std::string> transposed(hints.transposed.begin(), hints.transposed.end());
  for (const std::string& name : model.quantised_parts()) exempt.insert(name);
  std::vector<std::string> names;
  for (const NamedTensor& each : registry.parameters) names.push_back(each.name);
  for (const std::string& path : options.unquantized) {
    const std::vector<std::string> found = names_matching(names, path);
    if (found.empty()) {
      throw std::invalid_argument(
          text("unquantized has \"{}\", and the model has no parameter there. Use a path of named_modules(), "
               "or a part of one.",
               path));
    }
    exempt.insert(found.begin(), found.end());
  }

  std::unordered_map<const void*, Packing> packings;
  for (const auto& [name, tensor, persistent] : registry.parameters) {
    if (!is_frozen_and_plain(tensor)) continue;
    packings.try_emplace(tensor.unsafeGetTensorImpl(),
                         Packing{options.quantize, transposed.contains(name) ? std::vector<std::int64_t>{1, 0}
                                                                             : memory_order(tensor)});
  }
  // A tied weight is left out if any of its names is.
  for (const auto& [name, tensor, persistent] : registry.parameters) {
    if (packings.contains(tensor.unsafeGetTensorImpl()) &&
        (exempt.contains(name) || !suits_packing(name, tensor.sizes()) || is_ignored(name, options.ignore) ||
         is_ignored(name, options.rank_local)))
      packings.erase(tensor.unsafeGetTensorImpl());
  }
  return packings;
}

}  // namespace shardline
