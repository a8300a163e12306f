#include "engine/device/kernels.h"

#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {

std::string placement_text(int rank, c10::Device device, std::string_view message) {
  return text("PlacementError on rank {} ({}): {}", rank, device.str(), message);
}

void Kernels::require(std::string_view launch, std::initializer_list<const View*> operands) const {
  for (const View* operand : operands) {
    if (operand->defined() && operand->device() != device_) {
      throw PlacementError(
          placement_text(rank_, device_,
                         text("shardline's {} was given an operand on {}, and did not launch.\n"
                              "Keep parameters and their gradients on world.device.",
                              launch, operand->device().str())));
    }
  }
}

void Kernels::pack(const View& to, const View& from, bool add) {
  require("pack", {&to, &from});
  TORCH_INTERNAL_ASSERT(from.count <= to.count && (from.count == 0 || from.dtype == to.dtype));
  if (to.count > 0) run_pack({to.dtype, to.data, from.data, from.count, to.count, add});
}

void Kernels::zero(const View& view) { pack(view, {}, false); }

kernels::AccumulateArgs accumulate_args(const View& shard, bool add, const Pieces& pieces) {
  return {.dtype = pieces.count > 0 ? pieces.own.dtype : shard.dtype,
          .shard = shard.data,
          .count = shard.count,
          .add = add,
          .pieces = pieces.count,
          .own_index = pieces.own_index,
          .own = pieces.own.data,
          .others = pieces.others.data,
          .stride = pieces.stride};
}

void Kernels::accumulate(const Sum& sum, const Pieces& pieces) {
  require("accumulate", {&sum.shard, &sum.partials, &pieces.own, &pieces.others});
  run_accumulate(accumulate_args(sum.shard, sum.add, pieces), sum.partials.get<double>());
}

void Kernels::total(const View& partials, const View& scratch, const View& result) {
  require("norm", {&partials, &scratch, &result});
  run_total(partials, scratch, result.get<double>());
}

void Kernels::decide(const DecideOperands& o) {
  require("decide", {&o.control, &o.squares, &o.groups, &o.group_of, &o.steps, &o.coefficients});
  run_decide({.control = o.control.get<kernels::Control>(),
              .squares = o.squares.get<double>(),
              .ranks = static_cast<int>(o.squares.count / kernels::kPack),
              .divisor = o.divisor,
              .max_norm = o.max_norm,
              .dynamic_scale = o.dynamic_scale,
              .parameters = o.steps.bytes() / std::int64_t{sizeof(std::int64_t)},
              .groups = o.groups.get<kernels::Hyper>(),
              .group_of = o.group_of.get<std::int32_t>(),
              .steps = o.steps.get<std::int64_t>(),
              .coefficients = o.coefficients.get<kernels::Coefficients<double>>()});
}

void Kernels::update(const UpdateOperands& o) {
  require("update", {&o.weights, &o.extra, &o.gradients, &o.first, &o.second, &o.segments, &o.coefficients});
  run_update({.dtype = o.weights.dtype,
              .weights = o.weights.data,
              .extra = o.extra.data,
              .gradients = o.gradients.data,
              .first = o.first.data,
              .second = o.second.data,
              .count = o.weights.count,
              .segments = o.segments.get<kernels::Segment>(),
              .segment_count = o.segments.bytes() / std::int64_t{sizeof(kernels::Segment)},
              .coefficients = o.coefficients.get<kernels::Coefficients<double>>()});
}

void Kernels::weight_gradient(const View& to, const at::Tensor& grad_output, const at::Tensor& input,
                              bool add) {
  const View left = View::of(grad_output);
  const View right = View::of(input);
  require("weight gradient", {&to, &left, &right});
  TORCH_INTERNAL_ASSERT(left.dtype == to.dtype && right.dtype == to.dtype &&
                        to.count == grad_output.size(1) * input.size(1));
  run_weight_gradient(to, grad_output, input, add);
}

View Kernels::allocate(DType dtype, std::int64_t count) const {
  return View::allocate(device_, dtype, count);
}

View Kernels::zeros(DType dtype, std::int64_t count) {
  View view = allocate(dtype, count);
  zero(view);
  return view;
}

View Kernels::allocate_pinned(std::int64_t bytes) const {
  return View::allocate(c10::kCPU, DType::byte, bytes);
}

}  // namespace shardline
