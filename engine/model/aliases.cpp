#include "engine/model/aliases.h"

#include <algorithm>
#include <unordered_set>

#include "engine/dispatch/dispatch.h"

namespace shardline {
namespace {

struct Extent {
  const std::byte* begin;
  const std::byte* end;
  const std::string* name;
  bool moves;
};

}  // namespace

std::optional<std::pair<std::string, std::string>> find_aliases(const std::vector<NamedTensor>& moving,
                                                                const std::vector<NamedTensor>& staying) {
  std::vector<Extent> extents;
  std::unordered_set<const void*> seen;
  for (const auto* tensors : {&moving, &staying}) {
    for (const auto& [name, tensor, persistent] : *tensors) {
      if (!seen.insert(tensor.unsafeGetTensorImpl()).second || tensor.numel() == 0 || tensor.is_meta() ||
          tensor.layout() != c10::kStrided || tensor.key_set().has(c10::DispatchKey::Python)) {
        continue;
      }
      if (const Watcher* watcher = watcher_of(tensor); watcher && !watcher->has_values()) continue;
      const auto* begin = static_cast<const std::byte*>(tensor.const_data_ptr());
      // Tensors with gaps may interleave and share nothing, so only their first element counts.
      const std::int64_t count = tensor.is_non_overlapping_and_dense() ? tensor.numel() : 1;
      extents.push_back({begin, begin + count * tensor.element_size(), &name, tensors == &moving});
    }
  }
  std::ranges::stable_sort(extents, {}, &Extent::begin);
  for (auto first = extents.begin(); first != extents.end(); ++first) {
    for (auto second = std::next(first); second != extents.end() && second->begin < first->end; ++second) {
      if (first->moves || second->moves) return std::pair(*first->name, *second->name);
    }
  }
  return std::nullopt;
}

}  // namespace shardline
