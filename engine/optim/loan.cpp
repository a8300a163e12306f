#include "engine/optim/loan.h"

namespace shardline {

class Loan::LateCopy final : public Watcher, public std::enable_shared_from_this<LateCopy> {
 public:
  [[nodiscard]] bool has_values() const override { return !source.defined(); }

  std::shared_ptr<void> before_use(const Use& use) override {
    written = written || use.writes;
    if (has_values()) return nullptr;
    const at::Tensor copy = source.to(options, false, true);
    source.reset();
    internals::refuse_pointers(*storage,
                               nullptr);  // first: the next call makes the storage look at that again
    storage->set_data_ptr_noswap(watched_memory(View::of(copy), shared_from_this()));
    return nullptr;
  }

  at::Tensor source;
  c10::TensorOptions options;
  c10::StorageImpl* storage = nullptr;  ///< Which holds this object.
  bool written = false;
};

Loan::Loan(const at::Tensor& parameter, const at::Tensor& values, const at::Tensor& gradient)
    : parameter_(parameter), restore_(internals::set_aside(parameter)) {
  internals::replace_data(parameter, values);
  parameter.mutable_grad() = gradient;
}

Loan::Loan(const at::Tensor& parameter, c10::TensorOptions options)
    : parameter_(parameter), restore_(internals::set_aside(parameter)), copy_(std::make_shared<LateCopy>()) {
  const c10::Device device = options.device();
  const c10::ScalarType dtype = options.dtype().toScalarType();
  const c10::Storage storage(c10::Storage::use_byte_size_t(), parameter.numel() * c10::elementSize(dtype),
                             watched_memory({}, copy_, device), c10::GetAllocator(device.type()), true);
  copy_->source = internals::alias_of(parameter);
  copy_->options = options;
  copy_->storage = storage.unsafeGetStorageImpl();
  const at::Tensor late = tensor_over(storage, dtype, parameter.sizes(), parameter.strides());
  internals::refuse_pointers(*copy_->storage,
                             "This rank does not update this parameter, so it has no memory here.");
  set_watched(late, true);
  internals::replace_data(parameter, late);
}

bool Loan::written() const { return copy_ && (copy_->written || watcher_of(parameter_) != copy_.get()); }

}  // namespace shardline
