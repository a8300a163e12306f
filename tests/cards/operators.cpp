// ATen on stand-in cards. Each CUDA kernel is replaced by the CPU's, on tensors that alias the card's memory.
// Allocation, views, pinning and copies to and from the host stay torch's own.
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/CPUAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <set>
#include <span>

#include "tests/cards/driver.h"

namespace cards {
namespace {

using at::Tensor;
using c10::IValue;

constexpr c10::DispatchKeySet kCpu(c10::DispatchKey::CPU);

/// What a kernel does is hidden from autograd, autocast, dispatch modes and the engine's hook.
struct Unseen {
  c10::impl::ForceDispatchKeyGuard keys{c10::default_included_set,
                                        c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                            c10::autocast_dispatch_keyset |
                                            c10::DispatchKeySet(c10::DispatchKey::DeferredInit)};
};

/// One kernel on a device's current stream, and the CPU tensors that it works on.
class Aliases {
 public:
  Aliases(const std::string& name, c10::Device device)
      : guard_(device), kernel_(name, c10::cuda::getCurrentCUDAStream().stream()) {}

  Tensor of(const Tensor& tensor, bool writes) {
    if (!tensor.is_cuda()) return tensor;
    const c10::Storage& storage = tensor.storage();
    const std::size_t offset = tensor.storage_offset() * tensor.itemsize();
    const std::size_t bytes =
        at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
    // As in a real kernel, only a write asks for a mutable pointer.
    const void* address = bytes == 0 ? nullptr : writes ? tensor.mutable_data_ptr() : tensor.const_data_ptr();
    auto* contents = static_cast<std::byte*>(kernel_.use(address, bytes, writes));
    auto known = std::ranges::find(all_, tensor.unsafeGetTensorImpl(),
                                   [](const Alias& each) { return each.real.unsafeGetTensorImpl(); });
    if (known == all_.end()) {
      c10::Storage& shared = storages_[bytes > 0 ? static_cast<void*>(storage.unsafeGetStorageImpl())
                                                 : tensor.unsafeGetTensorImpl()];
      if (!shared) {
        shared = {{},
                  bytes > 0 ? storage.nbytes() : 0,
                  c10::DataPtr(bytes > 0 ? contents - offset : nullptr, c10::kCPU),
                  c10::GetDefaultCPUAllocator(),
                  true};
      }
      Tensor alias = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(shared), kCpu, tensor.dtype());
      alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                         bytes > 0 ? tensor.storage_offset() : 0);
      alias._set_conj(tensor.is_conj());
      alias._set_neg(tensor.is_neg());
      known = all_.insert(known, {tensor, alias, contents});
    }
    known->written = known->written || writes;
    return known->alias;
  }

  /// Gives each output that the CPU's kernel has resized its new shape and values.
  void follow_resizes() {
    for (const Alias& each : std::vector(all_)) {
      const auto& [real, alias, contents, written] = each;
      if (!written || (alias.sizes() == real.sizes() && alias.strides() == real.strides())) continue;
      const Tensor values = alias.clone();
      real.resize_(alias.sizes()).as_strided_(alias.sizes(), alias.strides());
      fill(real, values);
    }
  }

  Tensor on_card(const Tensor& result) {
    const auto known =
        std::ranges::find_if(all_, [&](const Alias& each) { return each.alias.is_same(result); });
    if (known != all_.end()) return known->real;
    const Tensor dense = result.is_non_overlapping_and_dense() ? result : result.contiguous();
    return fill(
        at::empty_strided(dense.sizes(), dense.strides(), dense.options().device(guard_.current_device())),
        dense);
  }

 private:
  struct Alias {
    Tensor real;
    Tensor alias;
    std::byte* contents;
    bool written = false;
  };

  /// Both are dense, with the same strides.
  Tensor fill(const Tensor& real, const Tensor& values) {
    if (real.numel() > 0)
      std::memcpy(kernel_.use(real.mutable_data_ptr(), real.nbytes(), true), values.const_data_ptr(),
                  real.nbytes());
    return real;
  }

  c10::cuda::CUDAGuard guard_;
  Kernel kernel_;
  std::vector<Alias> all_;
  std::map<const void*, c10::Storage> storages_;
};

IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list = value.toList().copy();
  for (std::size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), change));
  return list;
}

/// As on CUDA, only scalars and indices may be on the CPU.
c10::Device common_device(const c10::FunctionSchema& schema, const std::vector<IValue>& arguments) {
  std::optional<c10::Device> common;
  const auto meet = [&](c10::Device device) {
    TORCH_CHECK(common.value_or(device) == device,
                "Expected all tensors to be on the same device, but found at least two devices, ",
                common.value(), " and ", device, ", in ", schema.name());
    common = device;
  };
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isDevice() && arguments[i].toDevice().has_index()) meet(arguments[i].toDevice());
    map_tensors(arguments[i], [&](const Tensor& tensor) {
      if (!tensor.is_cpu() || (tensor.dim() > 0 && schema.arguments()[i].name() != "indices"))
        meet(tensor.device());
      return tensor;
    });
  }
  return common.value_or(c10::Device(c10::kCUDA, c10::cuda::current_device()));
}

/// Until the result is dropped, the CPU draws from the CUDA generator's seed and offset, which advances. So
/// saving and restoring that generator repeats the values.
auto draw_from(at::Generator generator) {
  at::Generator cpu = at::globalContext().defaultGenerator(c10::kCPU);
  const Tensor state = cpu.get_state();
  const std::uint64_t offset = generator.get_offset();
  generator.set_offset(offset + 4);
  cpu.set_current_seed(std::hash<std::string>()(text("{} {}", generator.current_seed(), offset)));
  return c10::make_scope_exit([cpu, state]() mutable { cpu.set_state(state); });
}

/// A product of 16-bit matrices is taken in fp32, since many CPUs emulate it a hundred times slower.
void multiply(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto operands = std::span(*stack).last(op.schema().arguments().size());
  const c10::ScalarType dtype = operands.front().toTensor().scalar_type();
  const bool widens =
      c10::isReducedFloatingType(dtype) && std::ranges::all_of(operands, [&](const IValue& each) {
        return !each.isTensor() || each.toTensor().scalar_type() == dtype;
      });
  for (IValue& each : operands) {
    if (widens && each.isTensor()) each = each.toTensor().to(c10::kFloat);
  }
  op.redispatchBoxed(kCpu, stack);
  if (widens) stack->back() = stack->back().toTensor().to(dtype);
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static const std::set<std::string> products{"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"};
  const Unseen unseen;
  const c10::FunctionSchema& schema = op.schema();
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU),
                              "stand-in cards lack ", schema.name(), ", which has no kernel for the CPU");
  const std::vector<IValue> arguments = torch::jit::pop(*stack, schema.arguments().size());
  const c10::Device device = common_device(schema, arguments);
  Aliases aliases(schema.name(), device);
  at::Generator generator = at::globalContext().defaultGenerator(device);
  bool to_float = false;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    IValue& value = stack->emplace_back(map_tensors(arguments[i], [&](const Tensor& tensor) {
      return aliases.of(tensor, alias != nullptr && alias->isWrite());
    }));
    if (value.isDevice()) value = c10::Device(c10::kCPU);
    if (value.isGenerator()) generator = std::exchange(value, {}).toGenerator();
    // Only CUDA's softmax widens as it reads.
    if (schema.arguments()[i].name() == "half_to_float") to_float = std::exchange(value, false).toBool();
  }
  if (IValue& first = *(stack->end() - std::ssize(arguments)); to_float)
    first = first.toTensor().to(c10::kFloat);
  TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator, in ",
              schema.name());
  if (op.hasTag(at::Tag::nondeterministic_seeded)) {
    const auto drawing = draw_from(generator);
    op.redispatchBoxed(kCpu, stack);
  } else if (schema.name() == "aten::histc" &&
             schema.overload_name().empty()) {  // only CUDA's takes integers
    IValue& values = *(stack->end() - std::ssize(arguments));
    const c10::ScalarType dtype = values.toTensor().scalar_type();
    values = values.toTensor().to(c10::kDouble);
    op.redispatchBoxed(kCpu, stack);
    stack->back() = stack->back().toTensor().to(dtype);
  } else if (products.contains(schema.name()) && schema.overload_name().empty()) {
    multiply(op, stack);
  } else {
    op.redispatchBoxed(kCpu, stack);
  }
  aliases.follow_resizes();
  for (auto result = stack->end() - std::ssize(schema.returns()); result != stack->end(); ++result)
    *result = map_tensors(*result, [&](const Tensor& tensor) { return aliases.on_card(tensor); });
}

/// The CPU's kernel of a _foreach operator is a loop, which takes each tensor on its own device.
void run_in_a_loop(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Unseen unseen;
  op.redispatchBoxed(kCpu, stack);
}

Tensor& copy_tensor(Tensor& to, const Tensor& from, bool non_blocking) {
  if (!to.is_cuda() || !from.is_cuda()) return at::native::copy_(to, from, non_blocking);
  const Unseen unseen;
  Tensor source = from;
  if (from.device() != to.device()) {  // torch's own copy between cards is a memcpy only for plain tensors
    source = at::empty(from.sizes(), from.options().device(to.device()));
    at::native::copy_(source, from.contiguous(), non_blocking);
  }
  Aliases aliases("aten::copy_", to.device());
  aliases.of(to, true).copy_(aliases.of(source, false));
  return to;
}

/// For an operator whose backward only CUDA has.
void decompose(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
}

using Bias = std::optional<Tensor>;

Tensor biased(const Tensor& gates, const Bias& bias) {
  return bias && bias->defined() ? gates.add(*bias) : gates;
}

// The last result of both cells is a workspace for CUDA's backward, in whose place autograd follows these.
std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& input, const Tensor& hidden, const Tensor& cell,
                                             const Bias& input_bias, const Bias& hidden_bias) {
  const std::vector<Tensor> gates = biased(input, input_bias).add(biased(hidden, hidden_bias)).chunk(4, 1);
  const Tensor next = gates[1].sigmoid().mul(cell).add(gates[0].sigmoid().mul(gates[2].tanh()));
  return {gates[3].sigmoid().mul(next.tanh()), next, {}};
}

std::tuple<Tensor, Tensor> gru_cell(const Tensor& input, const Tensor& hidden, const Tensor& state,
                                    const Bias& input_bias, const Bias& hidden_bias) {
  const std::vector<Tensor> x = biased(input, input_bias).chunk(3, 1);
  const std::vector<Tensor> h = biased(hidden, hidden_bias).chunk(3, 1);
  const Tensor fresh = x[2].add(x[0].add(h[0]).sigmoid().mul(h[2])).tanh();
  return {state.sub(fresh).mul(x[1].add(h[1]).sigmoid()).add(fresh), {}};
}

struct Silence final : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

bool install() {
  const std::set<std::string> kept{"aten::empty",
                                   "aten::empty_strided",
                                   "aten::resize_",
                                   "aten::set_",
                                   "aten::record_stream",
                                   "aten::is_set_to",
                                   "aten::_local_scalar_dense",
                                   "aten::is_pinned",
                                   "aten::_pin_memory",
                                   "aten::_efficientzerotensor"};
  // These have no CUDA kernel of their own, but would choose one that the CPU lacks.
  const std::set<std::string> also{"aten::convolution", "aten::convolution_backward"};
  Silence silence;  // torch warns when a kernel is replaced
  const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  auto* aten = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !name.name.starts_with("aten::") || kept.contains(name.name)) continue;
    if (!op->hasKernelForDispatchKey(c10::DispatchKey::CUDA) &&
        !(also.contains(name.name) && name.overload_name.empty()))
      continue;
    const auto& results = op->schema().returns();
    if (!results.empty() && results[0].alias_info() != nullptr && !results[0].alias_info()->isWrite())
      continue;  // a view
    aten->impl(c10::toString(name).c_str(), name.name.starts_with("aten::_foreach_")
                                                ? torch::CppFunction::makeFromBoxedFunction<&run_in_a_loop>()
                                                : torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  }
  aten->impl("copy_", &copy_tensor);
  for (const c10::DispatchKey key : {c10::DispatchKey::AutogradCUDA, c10::DispatchKey::CUDA}) {
    auto* composed = new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
    composed->impl("_fused_rms_norm", torch::CppFunction::makeFromBoxedFunction<&decompose>());
    composed->impl("_thnn_fused_lstm_cell", &lstm_cell);
    composed->impl("_thnn_fused_gru_cell", &gru_cell);
  }
  // cuDNN has no twin on the CPU.
  at::globalContext().setUserEnabledCuDNN(false);
  at::globalContext().setSDPUseCuDNN(false);
  return true;
}

const bool installed = install();

}  // namespace
}  // namespace cards
