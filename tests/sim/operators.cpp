// ATen on the simulator: a few operators by hand, and the CPU's kernels for all the rest.
#include <ATen/EmptyTensor.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "engine/dispatch/dispatch.h"
#include "tests/sim/accelerator.h"

namespace sim {
namespace {

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

bool is_simulated(const at::Tensor& tensor) { return tensor.defined() && tensor.device().type() == kType; }

void touch(const at::Tensor& tensor, bool writes) {
  if (!is_simulated(tensor) || tensor.numel() == 0) return;
  const auto extent =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.element_size());
  access(writes ? tensor.data_ptr() : tensor.const_data_ptr(), static_cast<std::int64_t>(extent), writes);
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<c10::ScalarType> dtype, std::optional<c10::Layout> /*layout*/,
                         std::optional<c10::Device> device, std::optional<bool> /*pinned*/) {
  const c10::DeviceGuard on_device(device.value_or(current_device()));
  return at::detail::empty_strided_generic(sizes, strides, allocator(), kKeys, c10::dtype_or_default(dtype));
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype,
                 std::optional<c10::Layout> /*layout*/, std::optional<c10::Device> device,
                 std::optional<bool> /*pinned*/, std::optional<c10::MemoryFormat> format) {
  const c10::DeviceGuard on_device(device.value_or(current_device()));
  return at::detail::empty_generic(sizes, allocator(), kKeys, c10::dtype_or_default(dtype), format);
}

const at::Tensor& resize_empty(const at::Tensor& self, c10::IntArrayRef sizes,
                               std::optional<c10::MemoryFormat> /*format*/) {
  if (self.sizes() == sizes) return self;
  TORCH_CHECK(self.numel() == 0 || self.numel() == c10::multiply_integers(sizes),
              "the simulator resizes only empty tensors");
  if (self.numel() == 0) {
    self.unsafeGetTensorImpl()->set_storage_keep_dtype(at::empty(sizes, self.options()).storage());
  }
  self.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return self;
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  const c10::Device device = is_simulated(to) ? to.device() : from.device();
  const bool between_devices = is_simulated(from) && from.device() != device;
  if (between_devices) synchronize(from.device());
  begin_kernel(device, "copy");
  touch(from, false);
  touch(to, true);
  if (non_blocking && to.is_cpu()) {
    // Until the host has waited, it reads nonsense.
    on_completion([to, values = on_host(from).clone()] { to.copy_(values); });
    std::memset(to.data_ptr(), 0x7f, to.nbytes());
    return to;
  }
  on_host(to).copy_(on_host(from));
  if (non_blocking && from.is_cpu() && from.scalar_type() == c10::kByte) {
    on_completion([from, sent = from.clone()] {
      if (!from.equal(sent)) report_race("the host wrote to memory that a copy may still read");
    });
  }
  if (between_devices || (!non_blocking && (from.is_cpu() || to.is_cpu()))) synchronize(device);
  return to;
}

/// As on CUDA: one device, apart from scalars and indices on the CPU.
c10::Device common_device(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  std::vector<c10::Device> devices;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    shardline::for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      const bool accepted =
          tensor.is_cpu() && (tensor.dim() == 0 || schema.arguments()[i].name() == "indices");
      if (!accepted) devices.push_back(tensor.device());
    });
    if (arguments[i].isDevice() && arguments[i].toDevice().has_index()) {
      devices.push_back(arguments[i].toDevice());
    }
  }
  for (const c10::Device other : devices) {
    TORCH_CHECK(other == devices[0], "Expected all tensors to be on the same device, but found ", devices[0],
                " and ", other);
  }
  return devices.empty() ? current_device() : devices[0];
}

template <class Change>
c10::IValue map_tensors(const c10::IValue& value, const Change& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list = value.toList().copy();
  for (std::size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), change));
  return list;
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::vector<c10::IValue> arguments = torch::jit::pop(*stack, schema.arguments().size());
  const c10::Device device = common_device(schema, arguments);
  begin_kernel(device, schema.name());
  std::vector<std::pair<at::Tensor, at::Tensor>> written;  // on the device, and on the host
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const bool writes = schema.is_mutable({c10::SchemaArgType::input, i});
    stack->push_back(arguments[i].isDevice() ? c10::Device(c10::kCPU)
                                             : map_tensors(arguments[i], [&](const at::Tensor& tensor) {
                                                 touch(tensor, writes);
                                                 at::Tensor host = on_host(tensor);
                                                 if (writes) written.emplace_back(tensor, host);
                                                 return c10::IValue(host);
                                               }));
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  const auto fill = [](const at::Tensor& tensor, const at::Tensor& values) {
    touch(tensor, true);
    on_host(tensor).copy_(values);
    return tensor;
  };
  for (const auto& [tensor, host] : written) {
    if (tensor.sizes() != host.sizes()) fill(resize_empty(tensor, host.sizes(), {}), host);
  }
  for (auto result = stack->end() - std::ssize(schema.returns()); result != stack->end(); ++result) {
    if (result->isScalar()) synchronize(device);
    *result = map_tensors(*result, [&](const at::Tensor& host) -> c10::IValue {
      for (const auto& [tensor, alias] : written) {
        if (alias.is_same(host)) return tensor;
      }
      return fill(at::empty_like(host, host.options().device(device)), host);
    });
  }
}

}  // namespace

at::Tensor on_host(const at::Tensor& tensor) {
  if (!is_simulated(tensor)) return tensor;
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), tensor.scalar_type());
  // The const accessor keeps a read from looking like a write to the engine.
  return at::from_blob(const_cast<void*>(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(),
                       tensor.scalar_type());
}

void register_operators() {
  const auto fallback = [] { return torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>(); };
  // The registrations last as long as the process.
  static auto* const aten =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
  static auto* const any =
      new torch::Library(torch::Library::IMPL, "_", c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
  any->fallback(fallback());
  aten->impl("empty.memory_format", &empty);
  aten->impl("empty_strided", &empty_strided);
  aten->impl("resize_", &resize_empty);
  aten->impl("_copy_from", &copy_from);
  aten->impl("as_strided", &at::native::as_strided_tensorimpl);
  aten->impl("view", &at::native::view);
  aten->impl("_reshape_alias", &at::native::_reshape_alias);
  aten->impl("unfold", &at::native::unfold);
  aten->impl("record_stream",
             [](at::Tensor& self, c10::Stream stream) { record_stream(self.storage().data(), stream); });
  aten->impl("_has_compatible_shallow_copy_type",
             [](const at::Tensor& /*self*/, const at::Tensor& /*from*/) { return true; });
  // LibTorch would otherwise look for a vendor's own version of these.
  for (const char* name : {"convolution", "convolution_backward", "native_layer_norm"}) {
    aten->impl(name, fallback());
  }
}

}  // namespace sim
