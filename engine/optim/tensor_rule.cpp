#include <ATen/ops/empty.h>

#include "engine/optim/local_rule.h"

namespace shardline {
namespace {

/// A parameter's state as its updater tells the other ranks of it.
struct Announcement {
  int parameter = 0;
  std::int64_t steps = 0;
  std::string values;
  std::vector<std::string> names;
  std::vector<TensorLayout> slots;

  static void fields(auto& self, auto& visit) {
    visit(self.parameter, self.steps, self.values, self.names, self.slots);
  }
};

struct News {
  std::vector<Announcement> states;
  std::vector<std::string> notes;

  static void fields(auto& self, auto& visit) { visit(self.states, self.notes); }
};

/// The work of an update that multiplies the tensor by itself as a matrix, as Muon's and Shampoo's do.
double cost_of(const Parameter& parameter) {
  const auto count = static_cast<double>(parameter.tensor.numel());
  if (parameter.sizes.size() < 2 || count == 0) return count;
  const auto rows = static_cast<double>(parameter.sizes.front());
  return count * std::min(rows, count / rows);
}

/// Each tensor has one updater, which keeps all of its state. The gradient and the master weights
/// travel there from their shards, and the new weights travel back. The shards stay as they are.
class TensorRule final : public LocalRule {
 public:
  explicit TensorRule(const Parts& parts)
      : LocalRule(parts), table_(parts.table), loads_(parts.table.plan().ranks()) {}

  /// Gives the costliest tensor to the rank with the least work, and so on. Frozen ones go last.
  void grow() override {
    LocalRule::grow();
    std::vector<int> added;
    for (auto p = static_cast<int>(updaters_.size()); p < table_.count(); ++p) {
      if (table_[p].optimizer == parts_.optimizer) added.push_back(p);
    }
    updaters_.resize(table_.count(), -1);
    std::ranges::stable_sort(added, std::greater(), [&](int p) {
      return std::pair(table_[p].tensor.requires_grad(), cost_of(table_[p]));
    });
    for (const int p : added) {
      updaters_[p] = table_.rank();
      if (table_[p].local) continue;
      const auto least = std::ranges::min_element(loads_);
      updaters_[p] = static_cast<int>(least - loads_.begin());
      *least += cost_of(table_[p]);
    }
  }

  void update(const Step& step) override {
    const std::vector<double> scales = gradient_scales(step);
    if (scales.empty()) return;
    const std::vector<std::vector<int>> rounds = rounds_of(step.parameters);
    std::map<int, Local> own;
    for (int p = 0; p < table_.count(); ++p) {
      if (is_mine(p) && step.settings.group_of[p] >= 0) own[p] = {};
    }
    for (const std::vector<int>& round : rounds) collect(round, scales, own);
    announce(step_local(own), own);
    for (const std::vector<int>& round : rounds) scatter(round, own);
    for (const int b : step.buckets) step.publish(b);
  }

  [[nodiscard]] ShardedTensor slot(int p, const std::string& name) const override {
    const TensorLayout& layout = layouts_[p].slots.at(name);
    const std::int64_t count = c10::multiply_integers(layout.sizes);
    if (!is_mine(p) || count == 0) return ShardedTensor::over(layout, {}, {});
    return read_on_device(
        ShardedTensor::over(layout, {{0, count}}, {flattened(local_[p].slots.at(name), layout.dim_order)}));
  }

  void reset(int p, const StateLayout& layout) override {
    layouts_[p] = widened(p, layout);
    if (is_mine(p)) allocate_local(p, layouts_[p], [](const TensorLayout& whole) { return whole; });
  }

 private:
  [[nodiscard]] bool is_mine(int p) const { return updaters_[p] == table_.rank(); }

  [[nodiscard]] at::Tensor in_own_memory(const at::Tensor& weights) const {
    return parts_.shards_may_be_remote ? weights.clone() : weights;
  }

  /// The parameters that travel together. All do, unless they only pass through the device on their way to
  /// the host.
  [[nodiscard]] std::vector<std::vector<int>> rounds_of(const std::vector<bool>& stepping) const {
    std::vector<std::vector<int>> rounds(1);
    std::int64_t bytes = 0;
    for (int p = 0; p < table_.count(); ++p) {
      if (!stepping[p]) continue;
      if (parts_.offloader.offloads().optimizer && bytes >= table_.plan().bucket_bytes()) {
        rounds.emplace_back();
        bytes = 0;
      }
      rounds.back().push_back(p);
      bytes += static_cast<std::int64_t>(table_[p].tensor.nbytes());
    }
    return rounds;
  }

  /// Adds a transfer for each rank's runs of the flat tensor `whole`.
  void add_runs_of_all_ranks(int p, const at::Tensor& whole, std::vector<Transfer>& transfers) const {
    const View all = View::of(whole);
    const Plan& plan = table_.plan();
    for (const SliceIndex index : plan.slices_of(p)) {
      const Slice& slice = plan.slice(index);
      const std::int64_t shard = plan.shard_size(index.bucket);
      for (std::int64_t done = 0; done < slice.count;) {
        const std::int64_t at = slice.offset + done;
        const std::int64_t count = std::min(slice.count - done, shard - at % shard);
        transfers.push_back({table_[p].local ? table_.rank() : static_cast<int>(at / shard),
                             all.part(slice.begin + done, count)});
        done += count;
      }
    }
  }

  /// Collective. Brings each tensor's gradient and master weights to its updater.
  void collect(const std::vector<int>& round, const std::vector<double>& scales, std::map<int, Local>& own) {
    std::vector<Transfer> sends;
    std::vector<Transfer> receives;
    for (const int p : round) {
      const Parameter& parameter = table_[p];
      const ShardedTensor masters = parts_.masters.values(p);
      for (const OwnedSlice& slice : parameter.owned)
        sends.push_back(
            {updaters_[p], View::of(parts_.gradients.piece(slice).tensor().to(masters.layout.dtype))});
      for (const Run& run : masters.runs)
        sends.push_back({updaters_[p], View::of(in_own_memory(masters.read(run)))});
      if (!is_mine(p)) continue;
      for (at::Tensor* tensor : {&own.at(p).gradient, &own.at(p).weight}) {
        const at::Tensor flat =
            at::empty({parameter.tensor.numel()},
                      at::TensorOptions(parts_.kernels.device()).dtype(masters.layout.dtype));
        add_runs_of_all_ranks(p, flat, receives);
        *tensor = tensor_over(flat.storage(), masters.layout.dtype, parameter.sizes, parameter.strides);
      }
    }
    parts_.comm.all_to_all(std::move(sends), std::move(receives));
    for (const int p : round) {
      if (!is_mine(p)) continue;
      Local& local = own.at(p);
      local = {local.weight.to(local_device()), local.gradient.mul_(scales[p]).to(local_device())};
    }
  }

  /// Collective. Brings the new master weights back to their shards.
  void scatter(const std::vector<int>& round, const std::map<int, Local>& own) {
    std::vector<Transfer> sends;
    std::vector<Transfer> receives;
    std::vector<std::function<void()>> writes;
    for (const int p : round) {
      const ShardedTensor masters = parts_.masters.values(p);
      if (is_mine(p))
        add_runs_of_all_ranks(p,
                              flattened(own.at(p).weight, table_[p].dim_order)
                                  .to(parts_.kernels.device(), masters.layout.dtype),
                              sends);
      for (const Run& run : masters.runs) {
        // The shard itself, unless the weights are 16-bit.
        const at::Tensor piece = in_own_memory(masters.read(run));
        receives.push_back({updaters_[p], View::of(piece)});
        if (masters.layout.dtype != table_[p].dtype || parts_.shards_may_be_remote)
          writes.emplace_back([write = masters.write, run, piece] { write(run.begin, piece); });
      }
    }
    parts_.comm.all_to_all(std::move(sends), std::move(receives));
    for (const auto& write : writes) write();
  }

  /// Collective. Tells all ranks the layout of the state that has changed, so that they can show it, and what
  /// else the class has counted.
  void announce(const std::string& note, const std::map<int, Local>& own) {
    News ours{{}, {note}};
    for (const auto& [p, local] : own) {
      const StateLayout layout = local_[p].layout();
      if (layout == layouts_[p]) continue;
      Announcement& announcement =
          ours.states.emplace_back(Announcement{p, layout.steps, layout.values, {}, {}});
      for (const auto& [name, slot] : layout.slots) {
        announcement.names.push_back(name);
        announcement.slots.push_back(slot);
      }
    }
    // An all-gather would send every rank an entry for every rank, most of them empty in a large job.
    News all;
    for (News& theirs : parts_.comm.team().gather(parts_.comm.call(), ours)) {
      std::ranges::move(theirs.states, std::back_inserter(all.states));
      if (std::ranges::count(all.notes, theirs.notes.at(0)) == 0) all.notes.push_back(theirs.notes[0]);
    }
    all = parts_.comm.team().broadcast(parts_.comm.call(), all);
    for (const Announcement& announced : all.states) {
      StateLayout& layout = layouts_.at(announced.parameter) = {announced.steps, announced.values};
      for (std::size_t i = 0; i < announced.names.size(); ++i)
        layout.slots[announced.names[i]] = announced.slots.at(i);
      if (table_[announced.parameter].local) layout = local_[announced.parameter].layout();
    }
    parts_.source.follow(all.notes);
  }

  const ParameterTable& table_;
  std::vector<int> updaters_;
  std::vector<double> loads_;  ///< For each rank.
};

}  // namespace

std::unique_ptr<UpdateRule> tensor_rule(const UpdateRule::Parts& parts) {
  return std::make_unique<TensorRule>(parts);
}

}  // namespace shardline
