#pragma once

#include "engine/dispatch/dispatch.h"

namespace shardline {

/// Knows every sign by which a write to a tensor shows.
class WriteWatch {
 public:
  enum class Sign : std::uint8_t {
    none,
    /// A mutable pointer was taken. A write through `.data` shows no more than that, but compiled kernels and
    /// torch.save take one only to read.
    pointer,
    /// An operator wrote, the tensor has other memory, or a NumPy array of it could have been written.
    write,
  };

  void start(const at::Tensor& tensor) {
    const c10::Storage& storage = tensor.storage();
    version_ = internals::version_of(tensor);
    storage_ = storage.getWeakStorageImpl();
    offset_ = tensor.storage_offset();
    // NumPy makes a storage fixed in size, and its array holds another tensor on it.
    fixed_ = !storage.resizable();
    lent_ = fixed_ && internals::holders_of(storage) > 1;
    watch_pointers(*storage.unsafeGetStorageImpl());
  }

  /// Since start(). `tensor` is the one that was given there, or has taken its place.
  [[nodiscard]] Sign sign(const at::Tensor& tensor) const {
    const c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
    const Watcher* watcher = watcher_of(tensor);
    if (internals::version_of(tensor) != version_ || storage != storage_.lock().get() ||
        tensor.storage_offset() != offset_ || lent_ || fixed_ == storage->resizable() ||
        (watcher != nullptr && watcher->holds_write()))
      return Sign::write;
    const bool pointed_to =
        internals::pointer_taken(*storage) || (watcher != nullptr && watcher->was_pointed_to());
    return pointed_to ? Sign::pointer : Sign::none;
  }

 private:
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_{c10::intrusive_ptr<c10::StorageImpl>()};
  std::int64_t version_ = 0;
  std::int64_t offset_ = 0;
  bool fixed_ = false;
  bool lent_ = false;
};

}  // namespace shardline
