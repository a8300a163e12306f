#include "engine/weights/shared_weight.h"

namespace shardline {

void SharedWeight::bind(const at::Tensor& tensor, c10::ScalarType dtype, c10::IntArrayRef sizes,
                        c10::IntArrayRef strides) {
  c10::Storage storage = watched_storage(shared_, shared_from_this());
  storage_ = storage.getWeakStorageImpl();
  address_ = shared_.data;
  set_data(tensor, tensor_over(std::move(storage), dtype, sizes, strides));
  // Views and aliases inherit the key, also those that autograd saves. So backward needs no hooks for
  // weights.
  set_watched(tensor, services_->hooked);
}

bool SharedWeight::is_bound(const at::Tensor& tensor, c10::IntArrayRef strides) const {
  return watcher_of(tensor) == this && tensor.storage_offset() == 0 && tensor.strides() == strides;
}

void SharedWeight::repoint() {
  const auto storage = storage_.lock();
  // The user may have resized the storage, which then has memory of its own.
  if (!storage || internals::memory_of(*storage).get() != address_) return;
  const View place = private_.defined() ? private_
                     : cached_          ? cached_->part(offset_, shared_.count)
                                        : shared_;
  if (std::exchange(address_, place.data) != place.data)
    repoint_watched(*storage, watched_memory(place, shared_from_this()));
}

void SharedWeight::make_private(const at::Tensor& values) {
  const std::scoped_lock lock(services_->mutex);
  if (private_.defined() || storage_.expired()) return;
  const View copy = services_->allocate(shared_.count);
  copy.tensor().copy_((values.defined() ? View::of(values).as(DType::byte) : shared_).tensor());
  private_ = copy;
  repoint();
}

View SharedWeight::take_private() {
  const std::scoped_lock lock(services_->mutex);
  View copy = std::exchange(private_, {});
  if (copy.defined()) repoint();
  return copy;
}

std::shared_ptr<void> SharedWeight::before_use(const Use& use) {
  if (!services_->hooked) return nullptr;
  const std::scoped_lock lock(services_->mutex);
  // NumPy makes a storage fixed in size, and goes on using the pointer that it has taken.
  if (const auto storage = storage_.lock(); !storage || !storage->resizable()) return nullptr;
  // A dispatch mode, as of selective checkpointing, must see only the user's own operators.
  const c10::impl::ExcludeDispatchKeyGuard unseen(c10::python_ks);
  if (use.writes) make_private();
  if (private_.defined() || services_->cache == nullptr || use.beside_empty) return nullptr;
  if (auto entry = services_->cache->acquire(block_, {offset_, offset_ + shared_.count}))
    cached_ = std::move(entry);
  ++readers_;
  repoint();
  return {nullptr, [self = shared_from_this()](void* /*nothing*/) {
            const std::scoped_lock again(self->services_->mutex);
            if (--self->readers_ > 0) return;
            self->cached_.reset();
            self->repoint();
          }};
}

}  // namespace shardline
