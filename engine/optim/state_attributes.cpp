#include "engine/optim/state_attributes.h"

#include <set>

namespace shardline {

StateAttributes::~StateAttributes() {
  try {
    for (int p = 0; p < std::ssize(entries_); ++p) park(p, false);
  } catch (...) {  // NOLINT(bugprone-empty-catch): a stand-in without values says so when it is read
  }
}

void StateAttributes::park(int parameter, bool copy) {
  Entry& entry = entries_[parameter];
  for (auto& [name, handle] : entry.slots) {
    handle.park([&, &slot = name] { return std::optional(rule_.slot(parameter, slot).detached(copy)); });
  }
  entry.slots.clear();
  entry.layout = {};
}

bool StateAttributes::is_shown(const Entry& entry, const ParameterState& state) const {
  const auto same = [](const auto& ours, const auto& theirs) {
    return ours.first == theirs.first && ours.second.is(theirs.second);
  };
  // The count is among the values where there are any.
  const bool same_steps = state.steps < 0 || !state.values.empty() || state.steps == entry.layout.steps;
  return same_steps && state.values == entry.layout.values &&
         std::ranges::equal(entry.slots, state.slots, same);
}

Fingerprints StateAttributes::find_edits(const Settings& settings) {
  const bool grown = std::ssize(entries_) < table_.count();
  entries_.resize(table_.count());
  replaced_.clear();
  if (grown || source_.state_may_be_edited()) {
    std::vector<bool> held(table_.count());
    for (ParameterState& state : source_.state()) {
      const std::optional<int> p = table_.index_of(state.parameter);
      if (!p || settings.group_of[*p] < 0) continue;
      held[*p] = true;
      if (is_shown(entries_[*p], state)) continue;
      state.count_steps();
      require_state_fits(source_.rule(), settings.groups[settings.group_of[*p]], table_[*p].name,
                         table_[*p].sizes, state.layout());
      replaced_[*p] = std::move(state);
    }
    for (int p = 0; p < table_.count(); ++p) {
      if (!held[p] && settings.group_of[p] >= 0 && !entries_[p].layout.empty())
        replaced_[p] = {table_[p].tensor};
    }
  }
  Fingerprints all = edits;
  for (int p = 0; p < table_.count(); ++p) {
    if (table_[p].local) continue;
    for (const auto& [name, handle] : entries_[p].slots) handle.add_gathered(all);
  }
  for (const auto& [p, state] : replaced_) {
    all.add(table_[p].name, state.steps, state.slots.size());
    if (table_[p].local) continue;
    all.add(table_[p].name, state.values);
    for (const auto& [name, tensor] : state.slots) {
      if (StandIn::of(tensor) == nullptr && !tensor.key_set().has(c10::DispatchKey::Python))
        all.add_bytes("the " + name + " of " + table_[p].name, tensor.to_dense());
    }
  }
  return all;
}

void StateAttributes::take_edits() {
  const PlainModes plain;
  edits = {};
  for (int p = 0; p < std::ssize(entries_); ++p) {
    if (replaced_.contains(p)) continue;
    for (auto& [name, handle] : entries_[p].slots) {
      handle.take_edits();
      handle.release_values();
    }
  }
  // All are parked first, since the user may have moved a stand-in to another entry.
  std::set<const StandIn*> in_place;
  for (const auto& [p, state] : replaced_) {
    for (const auto& [name, handle] : entries_[p].slots) {
      const auto kept = state.slots.find(name);
      if (kept != state.slots.end() && handle.is(kept->second)) in_place.insert(StandIn::of(kept->second));
    }
    park(p, true);
  }
  for (const auto& [p, state] : replaced_) {
    rule_.reset(p, state.layout());
    for (const auto& [name, tensor] : state.slots) {
      const ShardedTensor slot = rule_.slot(p, name);
      const StandIn* stand_in = StandIn::of(tensor);
      if (!in_place.contains(stand_in) || stand_in->has_values()) {
        slot.assign(StandIn::whole(tensor, *gatherer_));
        continue;
      }
      const ShardedTensor kept = stand_in->values();  // the same runs, so nothing need travel
      for (const Run& run : slot.runs) slot.write(run.begin, kept.read(run));
    }
  }
  if (!std::exchange(replaced_, {}).empty()) show();
}

void StateAttributes::show(bool all) {
  entries_.resize(table_.count());
  std::vector<ParameterState> changed;
  std::vector<at::Tensor> counted;
  std::vector<std::int64_t> counts;
  for (int p = 0; p < table_.count(); ++p) {
    if (table_[p].optimizer != optimizer_) continue;
    Entry& entry = entries_[p];
    StateLayout layout = rule_.layout(p);
    if (!all && layout.slots == entry.layout.slots && layout.values == entry.layout.values) {
      if (std::exchange(entry.layout.steps, layout.steps) == layout.steps) continue;
      counted.push_back(table_[p].tensor);
      counts.push_back(layout.steps);
      continue;
    }
    std::erase_if(entry.slots, [&](const auto& slot) {
      const auto now = layout.slots.find(slot.first);
      return now == layout.slots.end() || now->second != slot.second.layout();
    });
    ParameterState& state =
        changed.emplace_back(ParameterState{table_[p].tensor, layout.steps, layout.values});
    for (const auto& [name, slot] : layout.slots) {
      if (!entry.slots.contains(name))
        entry.slots.try_emplace(name, "the " + name + " of " + table_[p].name, p, name, slot, *this,
                                gatherer_);
      if (all) entry.slots.at(name).release_values();
      state.slots[name] = entry.slots.at(name).tensor();
    }
    entry.layout = std::move(layout);
  }
  if (!changed.empty()) source_.show_state(changed);
  if (!counted.empty()) source_.show_steps(counted, counts);
}

}  // namespace shardline
