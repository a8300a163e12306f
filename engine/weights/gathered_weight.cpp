#include "engine/weights/gathered_weight.h"

namespace shardline {
namespace {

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

std::shared_ptr<PendingGathers> PendingGathers::make(std::function<void(int)> wait) {
  auto gathers = std::make_shared<PendingGathers>();
  gathers->wait_ = std::move(wait);
  AllGathers& all = all_gathers();
  const std::scoped_lock lock(all.mutex);
  std::erase_if(all.each, [](const auto& earlier) { return earlier.expired(); });
  all.each.push_back(gathers);
  return gathers;
}

void PendingGathers::wait_everywhere() {
  AllGathers& all = all_gathers();
  std::unique_lock lock(all.mutex, std::defer_lock);
  // A forked child may have the lock from a thread that it lacks.
  if (!all.process.inherited()) lock.lock();
  if (!lock && !lock.try_lock()) return;
  const auto each = all.each;
  lock.unlock();
  for (const auto& weak : each) {
    if (const auto gathers = weak.lock()) gathers->wait(kAll);
  }
}

void PendingGathers::wait(int parameter) {
  if (!under_way_ || process_.inherited()) return;
  const std::scoped_lock lock(mutex_);
  if (wait_) wait_(parameter);
}

void PendingGathers::close() {
  under_way_ = false;
  const std::scoped_lock lock(mutex_);
  wait_ = nullptr;
}

std::shared_ptr<void> GatheredWeight::before_use(const Use& use) {
  if (internals::is_in_forward(use.tensor)) read_ = true;
  // A graph's replays pass no operator.
  if (internals::is_capturing(use.tensor.device())) address_known_ = true;
  gathers_->wait(parameter_);
  // Torch reports one pointer. If the operator takes it, the watch must start again.
  return {nullptr, [storage = use.tensor.storage()](void* /*nothing*/) {
            c10::StorageImpl& memory = *storage.unsafeGetStorageImpl();
            if (!internals::pointer_taken(memory)) return;
            if (auto* self = dynamic_cast<GatheredWeight*>(watcher_in(memory))) {
              self->pointed_to_ = true;
              watch_pointers(memory);
            }
          }};
}

void GatheredWeight::before_pointer() {
  // The hook turns itself off for the length of an operator.
  if (!c10::impl::tls_is_dispatch_key_excluded(internals::kHookKey)) address_known_ = true;
  before_raw_read();
}

void GatheredWeight::before_raw_read() { gathers_->wait(parameter_); }

const char* GatheredWeight::way_around(const at::Tensor& parameter) const {
  if (address_known_) return "has had its address taken, as by compiled code, a CUDA graph or torch.save";
  if (read_unseen_) return "is read by a kernel that is no operator";
  const c10::Storage& storage = parameter.storage();
  if (internals::holders_of(storage) > 1 || internals::is_held_by_python(storage))
    return "shares its memory with another tensor or array, such as one of a state_dict()";
  return nullptr;
}

}  // namespace shardline
