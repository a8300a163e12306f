#include "engine/guard/audit.h"

#include <ranges>

#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {
namespace {

constexpr std::size_t kMostWideLeaves = 4096;

constexpr std::string_view kFix =
    "Look for a cached device, or a closure or method bound to another copy of the model. "
    "world.device is the rank's device.";

/// Operators whose purpose is to cross devices, or that only look at a tensor's description.
bool crosses_devices(const c10::OperatorHandle& op) {
  static const std::unordered_set<std::string> names{"aten::to",
                                                     "aten::_to_copy",
                                                     "aten::copy_",
                                                     "aten::_foreach_copy_",
                                                     "aten::type_as",
                                                     "aten::detach",
                                                     "aten::item",
                                                     "aten::view_as",
                                                     "aten::reshape_as",
                                                     "aten::expand_as",
                                                     "aten::_has_compatible_shallow_copy_type"};
  return names.contains(op.operator_name().name);
}

bool complains_of_devices(std::string_view message) {
  return std::ranges::any_of(
      std::array{"device", "should be the same", "on CPU", "on cpu"},
      [&](const char* phrase) { return message.find(phrase) != std::string_view::npos; });
}

bool shares_memory(const at::Tensor& a, const at::Tensor& b) {
  return a.is_same(b) || (a.has_storage() && b.has_storage() &&
                          a.storage().unsafeGetStorageImpl() == b.storage().unsafeGetStorageImpl());
}

}  // namespace

void Audit::inspect(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
                    c10::function_ref<void()> run) {
  const c10::Device own = guard_.device();
  const auto is_other_accelerator = [&](c10::Device d) {
    return d != own && !d.is_cpu() && !d.is_meta() && d.has_index();
  };
  bool any_own = false;
  bool traced = internals::in_dispatch_mode();
  Operand foreign;
  Operand on_cpu;
  std::optional<c10::Device> destination;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isDevice() && is_other_accelerator(arguments[i].toDevice())) {
      destination = arguments[i].toDevice();
    }
    for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      if (tensor.key_set().has(c10::DispatchKey::Python)) {
        traced = true;  // a compiler's stand-in, whose device says nothing
      } else if (tensor.device() == own) {
        any_own = any_own || !own.is_cpu() || tensor.dim() > 0;
      } else if (!tensor.is_cpu()) {
        if (!foreign.tensor.defined()) foreign = {tensor, i};
      } else if (!on_cpu.tensor.defined() || on_cpu.tensor.dim() == 0) {
        on_cpu = {tensor, i};
      }
    });
  }
  // Work on meta tensors alone computes shapes, on no device.
  const bool has_foreign = foreign.tensor.defined() && (any_own || !foreign.tensor.is_meta());
  if ((has_foreign || destination) && !traced && !crosses_devices(op)) {
    if (has_foreign && !tolerated(foreign.tensor.device())) refuse(op, foreign);
    if (destination && !tolerated(*destination)) {
      guard_.refuse(text("{} was asked to make a tensor on {}, and did not run.\n{}", op.operator_name().name,
                         destination->str(), kFix));
    }
  }
  const bool mixes_widths = !traced && note_dtypes(arguments);
  try {
    run();
  } catch (const c10::Error& error) {
    if (dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
        error.msg().starts_with("CUDA error"))
      throw;
    if (on_cpu.tensor.defined() && any_own && complains_of_devices(error.msg())) refuse(op, on_cpu);
    if (mixes_widths && error.msg().find("type") != std::string::npos) name_wide_tensors(error);
    throw;
  }
}

bool Audit::note_dtypes(c10::ArrayRef<c10::IValue> arguments) {
  if (precision_ == Precision::fp32) return false;
  bool narrow = false;
  bool wide = false;
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      if (!tensor.is_floating_point()) return;
      (tensor.element_size() == 2 ? narrow : wide) = true;
      if (tensor.element_size() == 2 || tensor.grad_fn() || !tensor.has_storage()) return;
      const std::scoped_lock lock(mutex_);
      // An evaluation of any length must not pile them up.
      if (wide_leaves_.size() >= kMostWideLeaves) wide_leaves_.pop_front();
      wide_leaves_.push_back(tensor.storage().getWeakStorageImpl());
    });
  }
  return narrow && wide;
}

void Audit::name_wide_tensors(const c10::Error& error) {
  const std::vector<PlacementGuard::Known> known = guard_.known();
  const std::scoped_lock lock(mutex_);
  // The one that was used last is the likeliest to have widened the operand.
  for (const auto& storage : std::views::reverse(wide_leaves_)) {
    for (const auto& [held, ignored] : known) {
      const at::Tensor& tensor = held.tensor;
      if (!tensor.has_storage() || tensor.storage().unsafeGetStorageImpl() != storage.lock().get()) continue;
      throw Error(text(
          "Error on rank {}: {}\nThe model computes in {}, but model.{} keeps its dtype, {}, and widens "
          "what it is combined with.\nCast it where it is used, as with .to(x.dtype), or before wrapping.",
          guard_.rank(), error.msg(), name_of(precision_), held.name, c10::toString(tensor.scalar_type())));
    }
  }
}

bool Audit::tolerated(c10::Device device) {
  {
    const std::scoped_lock lock(mutex_);
    if (std::ranges::find(tolerated_, device) != tolerated_.end()) return true;
  }
  const auto excuses = [&](const auto& known) {
    return known.ignored && known.held.tensor.device() == device;
  };
  if (std::ranges::none_of(guard_.known(), excuses) && !guard_.ignores_tensor_on(device)) return false;
  const std::scoped_lock lock(mutex_);
  tolerated_.push_back(device);
  return true;
}

void Audit::refuse(const c10::OperatorHandle& op, const Operand& operand) const {
  const at::Tensor& tensor = operand.tensor;
  const std::string use = text("is on {}, and reached {} as '{}', which did not run", tensor.device().str(),
                               op.operator_name().name, op.schema().arguments().at(operand.argument).name());
  for (const auto& [held, ignored] : guard_.known()) {
    if (!shares_memory(held.tensor, tensor)) continue;
    guard_.refuse(text("model.{} {}.\n{}", held.name, use,
                       held.holder.empty() ? "Keep it on world.device." : explain(held)));
  }
  guard_.refuse(text(
      "a {}tensor of shape {} {}.\nThe model has not registered it. If it is a member, register it as a "
      "parameter or buffer. {}",
      tensor.requires_grad() && tensor.is_leaf() ? "trainable " : "", shape_text(tensor.sizes()), use, kFix));
}

}  // namespace shardline
