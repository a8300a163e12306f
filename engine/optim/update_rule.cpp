#include "engine/optim/update_rule.h"

#include "engine/util/text.h"

namespace shardline {

Settings Settings::read(OptimizerSource& source, const ParameterTable& table, int optimizer) {
  Settings settings{{}, std::vector<std::int32_t>(table.count(), -1)};
  for (const ParameterGroup& group : source.groups()) {
    for (const at::Tensor& tensor : group.parameters) {
      const std::optional<int> p = table.index_of(tensor);
      if (!p) continue;  // it joins at the end of the next backward
      if (table[*p].optimizer != optimizer) {
        throw std::invalid_argument(text(
            "{} moved from one optimizer to another after wrapping. Wrap the model again.", table[*p].name));
      }
      settings.group_of[*p] = static_cast<std::int32_t>(settings.groups.size());
    }
    settings.groups.push_back(group.hyper);
  }
  return settings;
}

void UpdateRule::prepare(const Settings& /*settings*/, const std::vector<bool>& parameters) {
  for (int b = 0; b < parts_.table.plan().bucket_count(); ++b) {
    if (parts_.table.holds_any(b, parameters)) parts_.masters.allocate(b);
  }
}

}  // namespace shardline
