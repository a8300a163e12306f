#include "engine/weights/model_weights.h"

#include <c10/util/ScopeExit.h>

#include <numeric>

#include "engine/model/aliases.h"
#include "engine/util/text.h"

namespace shardline {
namespace {

/// `partitioned` is the size of the rest. Buffers are named only where they matter, as a GPTQ model's do.
void warn_of_whole_ones(const std::vector<Item>& unmanaged, const std::vector<Item>& buffers,
                        std::int64_t partitioned) {
  constexpr std::int64_t kLarge = 1 << 20;
  std::vector<const Item*> whole;
  const auto size = [&] {
    return std::accumulate(whole.begin(), whole.end(), 0.0, [](double sum, const Item* item) {
      return sum + static_cast<double>(item->bytes());
    });
  };
  for (const Item& item : buffers) {
    if (!item.local && item.bytes() >= kLarge) whole.push_back(&item);
  }
  if (10 * size() < static_cast<double>(partitioned)) whole.clear();
  for (const Item& item : unmanaged) {
    if (!item.local && !item.tensor.requires_grad() && item.bytes() > 0) whole.push_back(&item);
  }
  if (whole.empty()) return;
  const Item& largest = **std::ranges::max_element(whole, {}, &Item::bytes);
  TORCH_WARN(
      text("stage=3 leaves {} ({}) whole on each rank{}. It partitions only parameters that are dense "
           "tensors, or subclasses "
           "with __tensor_flatten__.",
           largest.name, bytes_text(static_cast<double>(largest.bytes())),
           whole.size() > 1 ? text(", and {} more, {} in all", whole.size() - 1, bytes_text(size())) : ""));
}

}  // namespace

ModelWeights::ModelWeights(Partition& partition, ModelSource& model)
    : partition_(partition),
      model_(model),
      store_(ParameterStore::make({partition.job, partition.options, partition.topology, partition.table,
                                   partition.device, partition.comm, partition.offloader})),
      packed_(partition),
      edits_(partition),
      unsharded_(partition.kernels, partition.comm) {}

void ModelWeights::place(std::vector<Item> unmanaged, const std::vector<Item>& buffers,
                         InitialValues& initial) {
  for (const Item& item : packed_.take(unmanaged, initial)) edits_.add(item);
  std::int64_t partitioned = 0;
  for (const Parameter& parameter : partition_.table) partitioned += parameter.bytes();
  for (const Item& item : store_->take_frozen(unmanaged, initial)) {
    partitioned += item.bytes();
    frozen_.push_back({item, item.tensor.sizes().vec(), item.tensor.strides().vec()});
    edits_.add(item);
  }
  if (partition_.topology.sharers.size() > 1 && partition_.team.rank() == 0)
    warn_of_whole_ones(unmanaged, buffers, partitioned);
  unsharded_.place(unmanaged, buffers, initial);
}

WeakTensorSet& ModelWeights::trained() {
  static auto* const tensors = new WeakTensorSet;
  return *tensors;
}

std::vector<std::string> ModelWeights::quantized() {
  packed_.tidy();
  return packed_.names();
}

void ModelWeights::count(Memory& memory) const {
  store_->count(memory);
  packed_.count(memory);
}

void ModelWeights::grow(InitialValues& initial, const ParameterStore::KeepMaster& keep_master) {
  store_->grow(initial, keep_master);
  for (; parameters_ < partition_.table.count(); ++parameters_) edits_.add(partition_.table[parameters_]);
  edits_.watch();
}

void ModelWeights::rebind() {
  const ParameterTable& table = partition_.table;
  std::vector<int> unbound;
  std::vector<NamedTensor> moving;
  for (int p = 0; p < table.count(); ++p) {
    if (store_->is_bound(p)) continue;
    unbound.push_back(p);
    moving.push_back({table[p].name, table[p].tensor});
  }
  if (unbound.empty()) return;
  auto [staying, buffers] = model_.registry(true);
  staying.insert(staying.end(), buffers.begin(), buffers.end());
  std::erase_if(staying,
                [&](const NamedTensor& each) { return is_ignored(each.name, partition_.options.ignore); });
  for (const Parameter& parameter : table) staying.push_back({parameter.name, parameter.tensor});
  if (const auto tied = find_aliases(moving, staying)) {
    throw std::invalid_argument(
        text("On rank {}, {} and {} are now different tensors on the same memory, and a step would untie "
             "them. Tie weights before wrapping, by using one parameter in both places, or assign a clone().",
             partition_.team.rank(), tied->first, tied->second));
  }
  for (const int p : unbound) store_->rebind(p);
}

ModelWeights::Report ModelWeights::report(const Registry& registry) {
  rebind();
  packed_.tidy();
  Report report{edits_.report(), unsharded_.changes(registry), {}};
  for (const Frozen& weight : frozen_) {
    const at::Tensor& tensor = weight.tensor;
    // Another tensor on the same memory would stop following the weight.
    report.astray.push_back(watcher_of(tensor) == nullptr &&
                            (internals::holders_of(tensor.storage()) > 1 ||
                             tensor.scalar_type() != weight.dtype || tensor.sizes() != weight.sizes ||
                             tensor.strides() != weight.strides));
  }
  return report;
}

void ModelWeights::take_edits(const Report& on_any_rank, std::int64_t step) {
  edits_.verify(on_any_rank.edits, step);
  for (int f = 0; f < std::ssize(frozen_); ++f) {
    if (watcher_of(frozen_[f].tensor) != nullptr) continue;
    if (!on_any_rank.astray[f]) {
      store_->rebind_frozen(f, frozen_[f].tensor);
    } else if (!std::exchange(warned_of_copy_, true)) {
      TORCH_WARN(text(
          "{} is frozen and was partitioned, but rank {} now holds it whole: it was given memory of another "
          "dtype or layout, or that another tensor uses. Convert the model before wrapping it.",
          frozen_[f].name, partition_.team.rank()));
    }
  }
  // Before the gathers are launched, since compute waits for all that is ahead of a broadcast.
  unsharded_.synchronize(on_any_rank.buffers);
}

void ModelWeights::take_edits_at_rest(bool before_load) {
  packed_.tidy();
  edits_.verify_now(before_load);
  if (!before_load) update(false, [] {});
}

void ModelWeights::update(bool is_step, const std::function<void()>& work) {
  const auto watch = c10::make_scope_exit([&] {
    packed_.forget_writes();
    edits_.watch();
  });
  store_->begin_update();
  try {
    work();
  } catch (...) {
    if (partition_.team.watchdog().failed()) throw;
    store_->end_update();
    store_->wait_for_all();  // an earlier optimizer's gathers are under way
    throw;
  }
  store_->end_update();
  is_step ? store_->wait_as_needed() : store_->wait_for_all();
}

}  // namespace shardline
