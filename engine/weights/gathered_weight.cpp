#include "engine/weights/gathered_weight.h"

#include <mutex>

namespace shardline {
namespace {

thread_local int saves_under_way = 0;

struct AllGathers {
  std::mutex mutex;
  ProcessMark process;
  std::vector<std::weak_ptr<PendingGathers>> each;
};

AllGathers& all_gathers() {
  static auto* const all = new AllGathers;
  return *all;
}

}  // namespace

std::shared_ptr<PendingGathers> PendingGathers::make(Owner& owner) {
  auto gathers = std::make_shared<PendingGathers>();
  gathers->owner_ = &owner;
  set_before_foreign_operator(&wait_everywhere);
  AllGathers& all = all_gathers();
  const std::scoped_lock lock(all.mutex);
  all.process = {};
  std::erase_if(all.each, [](const auto& earlier) { return earlier.expired(); });
  all.each.push_back(gathers);
  return gathers;
}

void PendingGathers::tell_all(c10::function_ref<void(Owner&)> news) {
  AllGathers& all = all_gathers();
  if (all.process.inherited()) return;
  std::unique_lock lock(all.mutex);
  const auto each = all.each;
  lock.unlock();
  for (const auto& weak : each) {
    if (const auto gathers = weak.lock()) gathers->tell(news);
  }
}

void PendingGathers::set_saving(bool saving) {
  saves_under_way += saving ? 1 : -1;
  if (!saving) tell_all([](Owner& each) { each.watch_pointers_again(); });
}

void PendingGathers::tell(c10::function_ref<void(Owner&)> news) {
  if (process_.inherited()) return;
  const std::shared_lock lock(mutex_);
  if (owner_ != nullptr) news(*owner_);
}

void PendingGathers::close() {
  const std::scoped_lock lock(mutex_);
  owner_ = nullptr;
}

std::shared_ptr<void> GatheredWeight::before_use(const Use& use) {
  const bool in_forward = internals::is_in_forward(use.tensor);
  if (in_forward) read_ = true;
  gathers_->tell([&](PendingGathers::Owner& owner) {
    owner.wait_for(parameter_);
    if (in_forward) owner.note_forward();
  });
  return {nullptr, [storage = use.tensor.storage()](void* /*nothing*/) { watch_again(storage); }};
}

void GatheredWeight::watch_again(const c10::Storage& storage) {
  c10::StorageImpl& memory = *storage.unsafeGetStorageImpl();
  if (!internals::pointer_taken(memory)) return;
  if (auto* self = dynamic_cast<GatheredWeight*>(watcher_in(memory))) {
    self->pointed_to_ = true;
    watch_pointers(memory);
  }
}

void GatheredWeight::before_pointer() {
  // The hook turns itself off for the length of an operator.
  if (saves_under_way == 0 && !c10::impl::tls_is_dispatch_key_excluded(internals::kHookKey))
    address_known_ = true;
  before_raw_read();
}

void GatheredWeight::before_raw_read() {
  gathers_->tell([&](PendingGathers::Owner& owner) { owner.wait_for(parameter_); });
}

const char* GatheredWeight::way_around(const at::Tensor& parameter) const {
  if (address_known_) return "has had its address taken, as by a Triton kernel or NumPy";
  if (has_had_gradient_ && !read_) return "is read by a kernel that is no operator";
  const c10::Storage& storage = parameter.storage();
  if (internals::holders_of(storage) > 1 || internals::is_held_by_python(storage))
    return "shares its memory with another tensor or array, such as one of a state_dict()";
  return nullptr;
}

}  // namespace shardline
