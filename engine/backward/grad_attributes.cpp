#include "engine/backward/grad_attributes.h"

#include <ATen/ops/empty_strided.h>

#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {
namespace {

bool any(const std::vector<bool>& flags) { return std::ranges::find(flags, true) != flags.end(); }

}  // namespace

GradAttributes::GradAttributes(std::uint64_t engine, const ParameterTable& table, Gradients& gradients,
                               std::shared_ptr<ShardGatherer> gatherer, Average average)
    : engine_(engine),
      table_(table),
      gradients_(gradients),
      gatherer_(std::move(gatherer)),
      average_(std::move(average)) {}

std::vector<bool> GradAttributes::in_state(State state) const {
  std::vector<bool> flags(table_.count());
  for (std::size_t p = 0; p < attributes_.size(); ++p) flags[p] = attributes_[p].state == state;
  return flags;
}

void GradAttributes::show() {
  attributes_.resize(table_.count());
  // Until the gradients are finished, or under `uneven` until the step, another rank may have one for any
  // trainable parameter. After a backward that threw, zero_grad() must find something to clear.
  const bool all_trainable = uneven || !gradients_.finished() || gradients_.counts().threw;
  const bool ends_pass = std::exchange(in_pass_, false);
  for (int p = 0; p < table_.count(); ++p) {
    const Parameter& parameter = table_[p];
    Attribute& attribute = attributes_[p];
    if (!gradients_.present()[p] && !(ends_pass && all_trainable && parameter.tensor.requires_grad()))
      continue;
    if (!attribute.handle) {
      attribute.handle = std::make_unique<StandInHandle>(
          parameter.name + ".grad", p, "",
          TensorLayout{parameter.sizes, parameter.dim_order, parameter.dtype}, *this, gatherer_);
    }
    if (ends_pass || attribute.state == State::absent) attribute.state = State::live;
    parameter.tensor.mutable_grad() = attribute.handle->tensor();
  }
}

void GradAttributes::apply_zeros() {
  if (!std::exchange(zeros_due_, false)) return;
  const std::vector<bool> zeroing = in_state(State::zeroing);
  if (!any(zeroing)) return;
  gradients_.discard(zeroing, false);
  for (Attribute& attribute : attributes_) {
    if (attribute.state == State::zeroing) attribute.state = State::zero;
  }
}

void GradAttributes::drop(const std::vector<bool>& parameters) {
  if (!any(parameters)) return;
  const bool readable = gradients_.finished();
  for (int p = 0; p < std::ssize(attributes_); ++p) {
    Attribute& attribute = attributes_[p];
    if (!parameters[p] || std::exchange(attribute.state, State::absent) == State::absent) continue;
    if (attribute.handle->is(table_[p].tensor.grad())) table_[p].tensor.mutable_grad().reset();
    if (attribute.handle->reusable()) continue;
    std::exchange(attribute.handle, nullptr)->park([&] {
      return readable ? std::optional(gradients_.values(p).detached(false)) : std::nullopt;
    });
  }
  gradients_.discard(parameters, true);
}

void GradAttributes::take_edits() {
  attributes_.resize(table_.count());
  const PlainModes plain;
  std::vector<bool> dropped(table_.count());
  std::vector<std::pair<int, at::Tensor>> assigned;
  bool cleared = any(in_state(State::zeroing));
  apply_zeros();
  for (int p = 0; p < table_.count(); ++p) {
    Attribute& attribute = attributes_[p];
    const at::Tensor& gradient = table_[p].tensor.grad();
    const bool shown = attribute.state != State::absent;
    if (shown && attribute.handle->is(gradient)) continue;
    if (shown) {
      dropped[p] = cleared = true;
      attribute.not_cleared = false;
      if (attribute.state == State::live) edits.add(table_[p].name + ".grad");
    }
    // A stand-in of another gradient is read now, before that one can be dropped.
    if (gradient.defined()) assigned.emplace_back(p, StandIn::whole(gradient, *gatherer_));
  }
  const bool scaled_and_finished = gradients_.is_scaled() && gradients_.finished();
  for (const auto& [p, gradient] : assigned) table_[p].tensor.mutable_grad().reset();
  drop(dropped);
  for (int p = 0; p < table_.count(); ++p) {
    Attribute& attribute = attributes_[p];
    if (attribute.state == State::absent) continue;
    if (!table_[p].local) attribute.handle->add_gathered(edits);
    if (attribute.handle->take_edits() && attribute.state == State::zero) attribute.state = State::live;
  }
  const bool replaced =
      std::ranges::any_of(assigned, [&](const auto& entry) { return dropped[entry.first]; });
  if (cleared && !(replaced && !has_stepped_) && !any(in_state(State::live)) &&
      !any(in_state(State::stepped))) {
    gradients_.start_over({});
    has_stepped_ = false;
    edits = {};
  }
  for (const auto& [p, gradient] : assigned)
    assign(p, gradient, dropped[p] && scaled_and_finished && gradients_.counts().passes > 0);
  if (!assigned.empty()) show();
}

void GradAttributes::assign(int parameter, const at::Tensor& gradient, bool into_scaled_sum) {
  if (!into_scaled_sum) {
    gradients_.counts().assigned = true;
    return gradients_.add(parameter, gradient);
  }
  // Scaling it like the rest could overflow in 16 bits, so it is averaged wide, and written to the shards.
  gatherer_->meet("an assignment to " + table_[parameter].name + ".grad");
  const ShardedTensor values = gradients_.values(parameter);
  const at::Tensor wide =
      at::empty_strided(values.layout.sizes, table_[parameter].strides,
                        at::TensorOptions(gatherer_->device()).dtype(values.layout.dtype));
  wide.copy_(gradient.to_dense());
  if (!table_[parameter].local) average_(View::of(wide));
  values.assign(wide);
  gradients_.note_gradient(parameter);
}

void GradAttributes::warn_of_views() {
  for (const Parameter& parameter : table_) {
    const at::Tensor& gradient = parameter.tensor.grad();
    if (!gradient.defined() || !gradient.is_view() || std::exchange(warned_of_views_, true)) continue;
    TORCH_WARN(text(
        "{}.grad on rank {} is a view of another tensor, such as a flat buffer. Gradients are partitioned, "
        "so backward will not write there, and clipping or zeroing that tensor will not reach them. Use each "
        "p.grad, clip_grad_norm_() and zero_grad().",
        parameter.name, table_.rank()));
  }
}

void GradAttributes::withdraw() {
  warn_of_views();
  take_edits();
  const PlainModes plain;
  if (std::exchange(has_stepped_, false)) {
    const std::vector<bool> stepped = in_state(State::stepped);
    for (int p = 0; p < table_.count(); ++p)
      attributes_[p].not_cleared = attributes_[p].not_cleared || stepped[p];
    drop(stepped);
    gradients_.start_over(in_state(State::live));
  }
  for (int p = 0; p < table_.count(); ++p) {
    if (attributes_[p].state == State::absent) continue;
    table_[p].tensor.mutable_grad().reset();
    attributes_[p].handle->release_values();
    attributes_[p].state = State::absent;
  }
  in_pass_ = true;
}

void GradAttributes::mark_stepped(const std::vector<bool>& parameters) {
  show();
  has_stepped_ = true;
  edits = {};
  std::vector<bool> absent(table_.count());
  for (int p = 0; p < table_.count(); ++p) {
    Attribute& attribute = attributes_[p];
    attribute.rescaled = false;
    absent[p] = attribute.state != State::absent && !gradients_.present()[p];
    if (!parameters[p] || attribute.state == State::absent) continue;
    attribute.state = State::stepped;
    if (!attribute.not_cleared || std::exchange(warned_of_clearing_, true)) continue;
    TORCH_WARN(text(
        "{}.grad was not cleared between two steps. PyTorch would have added the old gradient to the new "
        "one, and shardline dropped it. Call zero_grad() after each step.",
        table_[p].name));
  }
  drop(absent);
}

void GradAttributes::clear() {
  const PlainModes plain;
  attributes_.resize(table_.count());
  drop(std::vector<bool>(table_.count(), true));
  for (Attribute& attribute : attributes_) attribute.not_cleared = false;
  gradients_.start_over({});
  has_stepped_ = false;
  edits = {};
}

void GradAttributes::retire() {
  for (std::size_t p = 0; p < attributes_.size(); ++p) {
    const at::Tensor& tensor = table_[static_cast<int>(p)].tensor;
    if (attributes_[p].handle && attributes_[p].handle->is(tensor.grad())) tensor.mutable_grad().reset();
  }
  attributes_.clear();
}

bool GradAttributes::rescaled_since_step(const std::vector<bool>& parameters) const {
  for (std::size_t p = 0; p < attributes_.size(); ++p) {
    if (parameters[p] && attributes_[p].rescaled) return true;
  }
  return false;
}

void GradAttributes::require_finished(const std::string& call) {
  if (in_pass_) {
    throw Error(
        text("{} came during a backward, while the gradients are being added up. Make it after the backward.",
             call));
  }
  before_use();
  apply_zeros();
  if (!gradients_.finished()) gradients_.finish(gatherer_->call(call), engine_);
}

ShardedTensor GradAttributes::values_of(const StandIn& stand_in) {
  if (!stand_in.has_values()) {
    require_finished("a read of the gradients");
    // The gathered tensor may be written, which only the ranks that own a part of it would notice.
    gradients_.fold_factors();
    require_finished("a read of the gradients");
  }
  return gradients_.values(stand_in.parameter());
}

bool GradAttributes::computes(Operation::Kind kind, const StandIn& stand_in) const {
  // A local gradient's norm covers every rank's, which its gathered values do not hold.
  return !stand_in.has_values() || (kind == Operation::Kind::norm && table_[stand_in.parameter()].local);
}

std::vector<at::Tensor> GradAttributes::compute(const Operation& operation,
                                                const std::vector<StandIn*>& stand_ins) {
  using Kind = Operation::Kind;
  if (operation.kind == Kind::zero && !in_pass_) {
    for (const StandIn* stand_in : stand_ins) {
      Attribute& attribute = attributes_[stand_in->parameter()];
      if (attribute.state == State::live) edits.add(stand_in->name());
      if (attribute.state != State::absent) attribute.state = State::zeroing;
      attribute.not_cleared = false;
    }
    zeros_due_ = true;
    return {};
  }
  for (const StandIn* stand_in : stand_ins) {
    if (stand_in->has_values()) attributes_[stand_in->parameter()].handle->take_edits();
  }
  require_finished(operation.kind == Kind::norm ? "a read of the gradients" : "an edit of the gradients");
  if (operation.kind == Kind::norm) {
    std::vector<at::Tensor> results;
    std::map<c10::ScalarType, at::Tensor> norms;
    for (const StandIn* stand_in : stand_ins) {
      const c10::ScalarType dtype = operation.dtype.value_or(table_[stand_in->parameter()].dtype);
      if (!norms.contains(dtype)) norms[dtype] = gradients_.norms(operation.order).to(dtype);
      results.push_back(norms[dtype].select(0, stand_in->parameter()));
    }
    return results;
  }
  std::vector<bool> parameters(table_.count());
  for (const StandIn* stand_in : stand_ins) parameters[stand_in->parameter()] = true;
  if (operation.kind == Kind::elementwise) {
    gradients_.fold_factors();
    const bool alone = gradients_.finished() && stand_ins.size() == 1;
    note_edit(operation, stand_ins);
    for (const StandIn* stand_in : stand_ins) {
      const int p = stand_in->parameter();
      if (uneven && !gradients_.present()[p]) continue;  // one process would have had None here
      edit_runs(gradients_.values(p), operation);
      gradients_.note_gradient(p);
      if (attributes_[p].state == State::zero) attributes_[p].state = State::live;
    }
    // Taking the norms now keeps them a local read.
    gradients_.finish_edit(gatherer_->call("an edit of the gradients"), engine_,
                           alone ? std::optional(stand_ins.front()->parameter()) : std::nullopt);
    return {};
  }
  if (operation.kind == Kind::unscale) {
    // A gradient has an element that is not finite just when its 1-norm is not.
    const at::Tensor norms = gradients_.norms(1);
    for_each_run(parameters, [&](int first, int count) { operation.apply(norms.narrow(0, first, count)); });
  }
  std::vector<StandIn*> unused;
  for (StandIn* stand_in : stand_ins) {
    Attribute& attribute = attributes_[stand_in->parameter()];
    if (attribute.state != State::stepped) unused.push_back(stand_in);
    attribute.rescaled = true;
  }
  note_edit(operation, unused);
  gradients_.scale(parameters, operation.apply);
  return {};
}

}  // namespace shardline
