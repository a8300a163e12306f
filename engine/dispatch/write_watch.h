// Notices writes that no version counter sees, such as those through `.data`. A storage can run a
// callback once, when a mutable pointer to it is first taken. Older versions of torch lack that.
#pragma once

#include <c10/core/Storage.h>

#include <optional>

namespace shardline {

template <class Impl = c10::StorageImpl>
constexpr bool kSeesPointers = requires(Impl impl) { impl.has_materializer(); };

/// The callback. It tells the storage's watcher, if it has one.
void report_pointer(c10::StorageImpl* storage);

template <class Impl = c10::StorageImpl>
void watch_writes(const c10::Storage& storage) {
  if constexpr (kSeesPointers<Impl>) {
    Impl& impl = *storage.unsafeGetStorageImpl();
    if (!impl.has_materializer()) impl.set_materializer(&report_pointer);
  }
}

/// Whether anything may have written since watch_writes(). Some kernels take a mutable pointer only
/// to read. Nothing where torch cannot tell.
template <class Impl = c10::StorageImpl>
std::optional<bool> maybe_written(const c10::Storage& storage) {
  if constexpr (kSeesPointers<Impl>) {
    const Impl& impl = *storage.unsafeGetStorageImpl();
    return !impl.has_materializer();
  } else {
    return std::nullopt;
  }
}

}  // namespace shardline
