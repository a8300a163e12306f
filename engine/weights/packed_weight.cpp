#include "engine/weights/packed_weight.h"

#include "engine/shard/stand_in.h"
#include "engine/util/text.h"
#include "engine/weights/packing.h"

namespace shardline {
namespace {

/// Held while an operator on a packed weight is launched, so that no other thread's stream sees its scratch
/// buffer. One for all weights cannot be taken in two orders.
std::recursive_mutex unpacking;
std::vector<std::weak_ptr<PackedWeight>> before_compiled_code;
bool compiled_code_runs = false;

/// No offset into a weight leads from here to memory, as it might from null.
View nowhere() {
  return {
      .storage = {},
      .data = reinterpret_cast<std::byte*>(std::uintptr_t{1} << 54)};  // NOLINT(performance-no-int-to-ptr)
}

/// The elements of its storage, of `count`, that an operator may read of `tensor`.
kernels::Interval span_of(const Use& use, DType dtype, std::int64_t count) {
  const at::Tensor& tensor = use.tensor;
  if (!use.op.starts_with("aten::") || use.op.find("as_strided") != std::string_view::npos ||
      tensor.element_size() != kernels::size_of(dtype))
    return {0, count};
  if (tensor.numel() == 0) return {0, 0};
  std::int64_t last = tensor.storage_offset();
  for (std::int64_t d = 0; d < tensor.dim(); ++d) last += (tensor.size(d) - 1) * tensor.stride(d);
  return {tensor.storage_offset(), last + 1};
}

}  // namespace

/// Takes the lock, and keeps our own operators from the user's modes and from the hook.
class PackedWeight::Quietly {
  std::scoped_lock<std::recursive_mutex> lock_{unpacking};
  PlainModes plain_;
  c10::impl::ExcludeDispatchKeyGuard unseen_{c10::python_ks.add(internals::kHookKey)};
};

void PackingServices::warn(const std::string& name, const char* cause) {
  if (!warned.insert(cause).second) return;
  TORCH_WARN(
      text("{} is no longer packed, and rank {} holds it whole: {} engine.quantized lists the weights that "
           "still are packed.",
           name, kernels->rank(), cause));
}

PackedWeight* PackedWeight::of(const at::Tensor& tensor) {
  auto* weight = dynamic_cast<PackedWeight*>(watcher_of(tensor));
  if (weight == nullptr) return nullptr;
  const Form& form = weight->form_;
  const bool is_all = tensor.scalar_type() == form.dtype && tensor.sizes() == form.sizes &&
                      tensor.strides() == strides_for(form.sizes, form.packing.dim_order);
  return is_all ? weight : nullptr;
}

void PackedWeight::expect_compiled_code() {
  const std::scoped_lock lock(unpacking);
  compiled_code_runs = internals::sees_pointers();
  for (const auto& each : std::exchange(before_compiled_code, {})) {
    if (const auto weight = each.lock(); weight && weight->users_ == 0) weight->point_to(weight->whole_);
  }
}

c10::Storage PackedWeight::make_storage() {
  const c10::Device device = services_->kernels->device();
  c10::Storage storage(c10::Storage::use_byte_size_t(), count() * c10::elementSize(form_.dtype),
                       c10::DataPtr(nullptr, device), c10::GetAllocator(device.type()), true);
  storage_ = storage.getWeakStorageImpl();
  point_to({});
  return storage;
}

void PackedWeight::bind(const at::Tensor& tensor) {
  const std::scoped_lock lock(unpacking);
  set_data(tensor, tensor_over(make_storage(), form_.dtype, form_.sizes,
                               strides_for(form_.sizes, form_.packing.dim_order)));
  set_watched(tensor, true);
  if (before_compiled_code.size() == before_compiled_code.capacity())
    std::erase_if(before_compiled_code, [](const auto& each) { return each.expired(); });
  before_compiled_code.push_back(weak_from_this());
}

void PackedWeight::point_to(const View& memory) {
  const auto storage = storage_.lock();
  // The user may have resized the storage, which then has memory of its own.
  if (!storage || internals::memory_of(*storage).get() != address_) return;
  const View place = memory.defined() ? memory : nowhere();
  address_ = place.data;
  repoint_watched(*storage, watched_memory(place, shared_from_this(), services_->kernels->device()));
  if (!memory.defined()) watch_pointers(*storage);
  if (memory.defined() || compiled_code_runs) return internals::refuse_pointers(*storage, nullptr);
  internals::refuse_pointers(
      *storage,
      text("{0} is packed, so it has no address, and only operators can read it. Use its .clone(), or pass "
           "unquantized=[\"{0}\"] for a kernel that takes pointers.",
           form_.name)
          .c_str());
}

View PackedWeight::allocate(bool in_host_memory) const {
  const c10::Device device = services_->kernels->device();
  const DType dtype = kernel_dtype(form_.dtype).value();
  const std::int64_t elements = in_whole_blocks(count());
  if (!in_host_memory || device.is_cpu()) return services_->kernels->allocate(dtype, elements);
  return services_->backend->make_mapper(device, true)
      ->allocate(elements * kernels::size_of(dtype))
      .as(dtype);
}

View PackedWeight::take_scratch() const {
  const DType dtype = kernel_dtype(form_.dtype).value();
  const std::int64_t elements = in_whole_blocks(count());
  if (services_->spare.held_bytes() < elements * kernels::size_of(dtype)) return allocate();
  const View spare = std::exchange(services_->spare, {});
  return {spare.storage, spare.data, elements, dtype};
}

void PackedWeight::unpack(const at::Tensor& bytes, const View& to, kernels::Interval elements) const {
  // In stage 3 this fetches them into the cache.
  Watcher* store = watcher_of(bytes);
  const std::shared_ptr<void> lease =
      store != nullptr ? store->before_use({bytes, false, "unpack"}) : nullptr;
  services_->kernels->dequantize(form_.packing.format, View::of(bytes), to, elements);
}

bool PackedWeight::unpacks_to(const at::Tensor& bytes, const View& values) const {
  const Quietly quietly;
  const View own = allocate();
  unpack(bytes, own, {0, count()});
  return own.part(0, count()).tensor().equal(values.part(0, count()).tensor());
}

bool PackedWeight::is_intact() const { return !whole_.defined() || gives(whole_); }

void PackedWeight::store(const at::Tensor& bytes) const {
  Watcher* store = watcher_of(form_.bytes);
  const std::shared_ptr<void> lease =
      store != nullptr ? store->before_use({form_.bytes, true, "pack"}) : nullptr;
  form_.bytes.copy_(bytes);
}

void PackedWeight::assign(const at::Tensor& bytes) {
  const Quietly quietly;
  store(bytes);
  if (!whole_.defined()) return;
  unpack(form_.bytes, whole_, {0, count()});
  for_good_ = false;
  tidy();
}

void PackedWeight::make_whole(bool in_host_memory) {
  if (whole_.defined()) return;
  const View whole = allocate(in_host_memory);
  unpack(form_.bytes, whole, {0, count()});
  whole_ = whole;
  point_to(whole_);
}

void PackedWeight::tidy() {
  if (!whole_.defined() || for_good_) return;
  const Quietly quietly;
  const c10::Storage storage(storage_.lock());
  if (!storage || users_ > 0) return;
  // This pointer and the weight hold the storage. Any other tensor may stand for a reader, such as NumPy.
  if (lent_ && internals::holders_of(storage) > 2) return;
  bool exact = gives(whole_);
  if (!exact) {
    const at::Tensor bytes =
        packed(*services_->kernels, whole_.part(0, count()).tensor(), {form_.packing.format, {0}});
    exact = unpacks_to(bytes, whole_);
    if (exact) store(bytes);
  }
  if (exact) {
    whole_ = {};
    lent_ = false;
    return point_to({});
  }
  for_good_ = true;
  if (!whole_.device().is_cpu() && !whole_.offloaded) {
    const View moved = allocate(true);
    moved.tensor().copy_(whole_.tensor());
    point_to(whole_ = moved);
  }
  services_->warn(form_.name, whole_.offloaded ? "it was written, and is not rounded again. It waits in host "
                                                 "memory, which is slow, until the model is wrapped again."
                                               : "it was written, and is not rounded again.");
}

bool PackedWeight::answer(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  // Autocast would give these a copy of the weight, and autograd would keep every such copy until backward.
  // So they get the same bytes as a weight of autocast's dtype.
  static const std::set<std::string> products{"aten::linear", "aten::addmm",  "aten::mm",
                                              "aten::matmul", "aten::bmm",    "aten::baddbmm",
                                              "aten::conv1d", "aten::conv2d", "aten::conv3d"};
  const auto narrow = internals::autocast_dtype(services_->kernels->device().type());
  if (!narrow || c10::elementSize(*narrow) != 2 || !products.contains(op.operator_name().name)) return false;
  bool replaced = false;
  for (c10::IValue& argument : std::span(stack).last(op.schema().arguments().size())) {
    if (!argument.isTensor() || form_.dtype != c10::kFloat) continue;
    const at::Tensor tensor = argument.toTensor();
    if (!tensor.defined() || watcher_of(tensor) != this || tensor.scalar_type() != c10::kFloat ||
        tensor.requires_grad())
      continue;
    Form form = form_;
    form.dtype = *narrow;
    const at::Tensor twin =
        tensor_over(std::make_shared<PackedWeight>(services_, std::move(form))->make_storage(), *narrow,
                    tensor.sizes(), tensor.strides(), tensor.storage_offset());
    set_watched(twin, true);
    argument = twin;
    replaced = true;
  }
  if (replaced) op.callBoxed(&stack);
  return replaced;
}

std::shared_ptr<void> PackedWeight::before_use(const Use& use) {
  const Quietly quietly;
  // numpy() and tolist() begin with the first, and read the memory later, as a collective does.
  if (use.op == "aten::resolve_conj" || use.op.starts_with("c10d::")) {
    make_whole(!use.writes);
    lent_ = true;
  }
  if (use.writes) {
    // So load_state_dict() holds one weight whole at a time.
    const auto earlier = std::exchange(services_->last_written, weak_from_this()).lock();
    if (earlier && earlier.get() != this && !earlier->lent_) earlier->tidy();
    make_whole(false);
    written_ = being_written_ = true;
  }
  if (whole_.defined() && (being_written_ || lent_ || !whole_.offloaded)) {
    point_to(whole_);
  } else {
    const View scratch = scratch_.defined() ? scratch_ : take_scratch();
    const auto [begin, end] = span_of(use, scratch.dtype, count());
    if (whole_.defined()) {
      scratch.part(begin, end - begin).tensor().copy_(whole_.part(begin, end - begin).tensor());
    } else {
      unpack(form_.bytes, scratch, {begin, end});
    }
    point_to(scratch_ = scratch);
  }
  ++users_;
  unpacking.lock();
  return {nullptr, [self = shared_from_this()](void* /*nothing*/) {
            const std::scoped_lock lock(std::adopt_lock, unpacking);
            self->end_use();
          }};
}

void PackedWeight::end_use() {
  if (--users_ > 0) return;
  being_written_ = false;
  point_to(whole_);
  const View scratch = std::exchange(scratch_, {});
  if (scratch.held_bytes() > services_->spare.held_bytes() && scratch.device().is_cpu())
    services_->spare = scratch;
}

void PackedWeight::before_pointer() {
  // An operator's own threads take pointers too, while it holds the lock.
  if (users_ > 0 || whole_.defined()) return;
  const Quietly quietly;
  make_whole(false);
  for_good_ = true;
  services_->warn(form_.name,
                  "a compiled kernel took its address. torch.compile keeps a weight packed if it only feeds "
                  "matrix products, and has their dtype.");
}

void PackedWeight::before_raw_read() {
  const Quietly quietly;
  make_whole(true);
  lent_ = services_->kernels->device().is_cpu();  // a device's storage can only be copied
}

}  // namespace shardline
