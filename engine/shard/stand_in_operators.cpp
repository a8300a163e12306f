// Recognises the operators that need no gather, and hands them to the stand-ins' owners.
#include "engine/shard/stand_in.h"

namespace shardline {
namespace {

using Kind = Operation::Kind;
using Arguments = std::vector<c10::IValue>;

c10::IValue argument(const c10::FunctionSchema& schema, const Arguments& arguments, const char* name) {
  const std::optional<int> index = schema.argumentIndexWithName(name);
  return index ? arguments[*index] : c10::IValue();
}

std::optional<Operation> as_norm(const c10::FunctionSchema& schema, const Arguments& arguments) {
  const c10::IValue keepdim = argument(schema, arguments, "keepdim");
  if (schema.is_mutable() || (keepdim.isBool() && keepdim.toBool())) return std::nullopt;
  const c10::IValue dim = argument(schema, arguments, "dim");
  if (!dim.isNone() && !(dim.isIntList() && dim.toIntList().empty())) return std::nullopt;
  c10::IValue order = argument(schema, arguments, "ord");
  if (order.isNone()) order = argument(schema, arguments, "p");
  Operation norm{Kind::norm};
  if (!order.isNone()) {
    // With an order, linalg.norm of a matrix is no norm of its elements.
    if (!order.isScalar() || (schema.name() == "aten::linalg_norm" && arguments[0].toTensor().dim() != 1))
      return std::nullopt;
    norm.order = order.toScalar().toDouble();
  }
  if (norm.order != 1 && norm.order != 2 && norm.order != HUGE_VAL) return std::nullopt;
  if (const c10::IValue dtype = argument(schema, arguments, "dtype"); !dtype.isNone())
    norm.dtype = dtype.toScalarType();
  return norm;
}

std::optional<Kind> kind_of_edit(const c10::OperatorHandle& op, std::size_t arguments) {
  const std::string& name = op.operator_name().name;
  const auto is = [&](const std::string& single) {
    return name == "aten::" + single || name == "aten::_foreach_" + single;
  };
  if (is("zero_")) return Kind::zero;
  if ((is("mul_") || is("div_")) && arguments == 2) return Kind::scale;
  if (name == "aten::_amp_foreach_non_finite_check_and_unscale_") return Kind::unscale;
  const bool elementwise =
      op.hasTag(at::Tag::pointwise) || name.starts_with("aten::_foreach_") || is("fill_");
  if (elementwise && name.ends_with('_')) return Kind::elementwise;
  return std::nullopt;
}

std::optional<Operation> as_edit(const c10::OperatorHandle& op, const Arguments& arguments) {
  const std::optional<Kind> kind = kind_of_edit(op, arguments.size());
  if (!kind) return std::nullopt;
  Digest digest;
  std::vector<at::Tensor> on_device;
  digest.add(op.operator_name().name);
  for (const c10::IValue& operand : std::span(arguments).subspan(1)) {
    if (operand.isList()) return std::nullopt;
    if (operand.isScalar()) digest.add(operand.toScalar().toDouble());
    if (!operand.isTensor() || !operand.toTensor().defined()) continue;
    const at::Tensor& tensor = operand.toTensor();
    if (tensor.numel() != 1 || tensor.dim() > 1 || watcher_of(tensor) != nullptr) return std::nullopt;
    tensor.is_cpu() ? digest.add(tensor.item<double>()) : on_device.push_back(tensor);
  }
  return Operation{.kind = *kind,
                   .digest = digest.value(),
                   .on_device = std::move(on_device),
                   .apply = [&op, &arguments](const at::Tensor& flat) {
                     Arguments stack = arguments;
                     stack[0] = arguments[0].isTensor() ? c10::IValue(flat) : c10::IValue(std::vector{flat});
                     op.callBoxed(stack);
                   }};
}

std::optional<Operation> as_operation(const c10::OperatorHandle& op, const Arguments& arguments) {
  static constexpr std::array kNorms{"aten::norm", "aten::linalg_norm", "aten::linalg_vector_norm",
                                     "aten::_foreach_norm"};
  const bool is_norm = std::ranges::find(kNorms, op.operator_name().name) != kNorms.end();
  return is_norm ? as_norm(op.schema(), arguments) : as_edit(op, arguments);
}

/// The operands of one owner, or of none, and their places in the operator's list.
struct Share {
  StandInOwner* owner;
  std::vector<StandIn*> stand_ins{};
  std::vector<at::Tensor> tensors{};
  std::vector<std::size_t> places{};
};

}  // namespace

bool StandIn::answer(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const std::size_t count = op.schema().arguments().size();
  const Arguments arguments = torch::jit::last(stack, count).vec();
  if (!arguments[0].isTensor() && !arguments[0].isTensorList()) return false;
  const std::optional<Operation> operation = as_operation(op, arguments);
  if (!operation) return false;

  const std::vector<at::Tensor> operands =
      arguments[0].isTensor() ? std::vector{arguments[0].toTensor()} : arguments[0].toTensorVector();
  std::vector<Share> shares;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    StandIn* stand_in = of(operands[i]);
    const bool computed = stand_in != nullptr && stand_in->owner_ != nullptr &&
                          stand_in->owner_->computes(operation->kind, *stand_in) &&
                          stand_in->is_covered_by(operands[i]);
    StandInOwner* owner = computed ? stand_in->owner_ : nullptr;
    auto share = std::ranges::find(shares, owner, &Share::owner);
    if (share == shares.end()) share = shares.insert(share, {owner});
    share->stand_ins.push_back(stand_in);
    share->tensors.push_back(operands[i]);
    share->places.push_back(i);
  }
  if (shares.size() == 1 && shares.front().owner == nullptr) return false;

  std::vector<at::Tensor> results(operands.size());
  for (const Share& share : shares) {
    std::vector<at::Tensor> computed;
    if (share.owner != nullptr) {
      const auto entered = share.stand_ins.front()->gatherer_.lock()->enter();
      const PlainModes plain;
      computed = share.owner->compute(*operation, share.stand_ins);
    } else {  // the ordinary tensors of a mixed list
      Arguments rest = arguments;
      rest[0] = share.tensors;
      op.callBoxed(rest);
      if (!rest.empty()) computed = rest[0].toTensorVector();
    }
    for (std::size_t i = 0; i < computed.size(); ++i) results[share.places[i]] = std::move(computed[i]);
  }
  torch::jit::drop(stack, count);
  if (operation->kind == Kind::norm) {
    stack.push_back(arguments[0].isTensor() ? c10::IValue(results[0]) : c10::IValue(results));
  } else if (!op.schema().returns().empty()) {
    stack.push_back(arguments[0]);
  }
  return true;
}

}  // namespace shardline
