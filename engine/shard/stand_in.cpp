#include "engine/shard/stand_in.h"

#include <ATen/ops/where.h>

#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {
namespace {

/// What reads memory without an operator gets this, since the hook cannot gather for it.
constexpr const char* kNoMemory =
    "This gradient or optimizer state is partitioned across the ranks, and has no memory to save, deep-copy "
    "or "
    "point to. Use its .clone(), made on all ranks.";

}  // namespace

void edit_runs(const ShardedTensor& values, const Operation& edit) {
  for (const Run& run : values.runs) {
    const at::Tensor piece = values.read(run);
    edit.apply(piece);
    values.write(run.begin, piece);
  }
}

bool StandInOwner::computes(Operation::Kind kind, const StandIn& stand_in) const {
  return !stand_in.has_values() && kind != Operation::Kind::norm;
}

std::vector<at::Tensor> StandInOwner::compute(const Operation& operation,
                                              const std::vector<StandIn*>& stand_ins) {
  note_edit(operation, stand_ins);
  for (const StandIn* stand_in : stand_ins) edit_runs(values_of(*stand_in), operation);
  return {};
}

void StandInOwner::note_edit(const Operation& operation, const std::vector<StandIn*>& stand_ins) {
  if (stand_ins.empty()) return;
  for (const StandIn* stand_in : stand_ins) edits.add(stand_in->name(), operation.digest);
  for (const at::Tensor& number : operation.on_device) edits.add_number(stand_ins.front()->name(), number);
}

StandIn* StandIn::of(const at::Tensor& tensor) { return dynamic_cast<StandIn*>(watcher_of(tensor)); }

at::Tensor StandIn::whole(const at::Tensor& tensor, ShardGatherer& gatherer) {
  const StandIn* stand_in = of(tensor);
  if (stand_in == nullptr || stand_in->gathered_) return tensor;
  const at::Tensor all = gatherer.gather(stand_in->values(), stand_in->layout_.dtype, stand_in->name_);
  return tensor_over(all.storage(), tensor.scalar_type(), tensor.sizes(), tensor.strides(),
                     tensor.storage_offset());
}

StandIn::StandIn(std::string name, int parameter, std::string slot, TensorLayout layout, StandInOwner* owner,
                 const std::shared_ptr<ShardGatherer>& gatherer)
    : name_(std::move(name)),
      parameter_(parameter),
      slot_(std::move(slot)),
      layout_(std::move(layout)),
      owner_(owner),
      gatherer_(gatherer) {}

StandIn::~StandIn() {
  if (const auto gatherer = gatherer_.lock(); gatherer && gathered_) gatherer->release(memory_.bytes());
}

ShardedTensor StandIn::values() const {
  if (owner_ != nullptr) return owner_->values_of(*this);
  if (parked_) return *parked_;
  throw Error(text("{} was discarded before it was read. Keep its .clone() instead.", name_));
}

bool StandIn::is_covered_by(const at::Tensor& tensor) const {
  return tensor.scalar_type() == layout_.dtype && tensor.numel() == c10::multiply_integers(layout_.sizes) &&
         tensor.is_non_overlapping_and_dense() && !tensor.is_neg();
}

std::shared_ptr<void> StandIn::before_use(const Use& use) {
  if (!gathered_) gather();
  if (!use.writes) return nullptr;
  written_ = true;
  if (owner_ != nullptr) owner_->edits.add(name_, std::string(use.op));
  return nullptr;
}

void StandIn::gather() {
  const auto gatherer = gatherer_.lock();
  if (!gatherer) {
    throw Error(text(
        "{} is partitioned across the ranks, and its engine was dropped. Keep a reference to the engine.",
        name_));
  }
  const auto entered = gatherer->enter();
  const PlainModes plain;
  const View all = View::of(gatherer->gather(values(), layout_.dtype, name_));
  if (memory_.defined()) {
    memory_.tensor().copy_(all.tensor());
  } else {
    memory_ = all;
  }
  point_to(memory_);
  watch_pointers(*storage_);
  gathered_ = true;
  written_ = false;
  parked_.reset();
  gatherer->hold(memory_.bytes(), name_);
}

void StandIn::point_to(const View& memory) {
  storage_->set_data_ptr_noswap(watched_memory(memory, self_.lock(), storage_->device()));
  internals::refuse_pointers(*storage_, memory.defined() ? nullptr : kNoMemory);
}

StandInHandle::StandInHandle(std::string name, int parameter, std::string slot, const TensorLayout& layout,
                             StandInOwner& owner, const std::shared_ptr<ShardGatherer>& gatherer)
    : stand_in_(
          std::make_shared<StandIn>(std::move(name), parameter, std::move(slot), layout, &owner, gatherer)),
      storage_(c10::Storage::use_byte_size_t(),
               c10::multiply_integers(layout.sizes) * c10::elementSize(layout.dtype),
               c10::DataPtr(nullptr, gatherer->device()), c10::GetAllocator(gatherer->device().type()), true),
      strides_(strides_for(layout.sizes, layout.dim_order)),
      tensor_(tensor_over(storage_, layout.dtype, layout.sizes, strides_)) {
  stand_in_->storage_ = storage_.unsafeGetStorageImpl();
  stand_in_->self_ = stand_in_;
  stand_in_->point_to({});
  set_watched(tensor_, true);
}

bool StandInHandle::is(const at::Tensor& other) const {
  return other.defined() && watcher_of(other) == stand_in_.get() && other.sizes() == layout().sizes &&
         other.strides() == strides_ && stand_in_->is_covered_by(other);
}

bool StandInHandle::reusable() const {
  return tensor_.use_count() == 1 && storage_.use_count() == 2 && is(tensor_) && !stand_in_->gathered_;
}

void StandInHandle::add_gathered(Fingerprints& edits) const {
  if (stand_in_->gathered_) edits.add_bytes(stand_in_->name_, stand_in_->memory_.tensor());
}

bool StandInHandle::take_edits() {
  StandIn& stand_in = *stand_in_;
  // NumPy makes a storage that it points to fixed in size, and writes to it unseen.
  if (!stand_in.gathered_ || !(stand_in.written_ || !storage_.resizable() || !internals::sees_pointers() ||
                               internals::pointer_taken(*stand_in.storage_))) {
    return false;
  }
  const ShardedTensor values = stand_in.values();
  const at::Tensor flat =
      tensor_over(stand_in.memory_.storage, layout().dtype, {c10::multiply_integers(layout().sizes)}, {1});
  for (const Run& run : values.runs) {
    // The shards may have more bits than the user saw. Elements that the user left alone keep them.
    const at::Tensor present = values.read(run);
    const at::Tensor edited = flat.narrow(0, run.begin, run.count);
    values.write(run.begin, at::where(edited.eq(present.to(layout().dtype)), present, edited));
  }
  return true;
}

void StandInHandle::release_values() {
  StandIn& stand_in = *stand_in_;
  if (!std::exchange(stand_in.gathered_, false)) return;
  if (const auto gatherer = stand_in.gatherer_.lock()) gatherer->release(stand_in.memory_.bytes());
  stand_in.point_to({});
  // Memory that NumPy points to must stay. The next gather uses it again.
  if (storage_.resizable()) stand_in.memory_ = {};
}

void StandInHandle::park(const std::function<std::optional<ShardedTensor>()>& values) {
  const auto storage = std::exchange(storage_, {}).getWeakStorageImpl();
  tensor_.reset();
  if (!storage.expired() && !stand_in_->gathered_) stand_in_->parked_ = values();
  stand_in_->owner_ = nullptr;
}

}  // namespace shardline
