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

kernels::PackArgs Kernels::pack_args(const View& to, const View& from, bool add) const {
  require("pack", {&to, &from});
  TORCH_INTERNAL_ASSERT(from.count <= to.count && (from.count == 0 || from.dtype == to.dtype));
  return {to.dtype, to.data, from.data, from.count, to.count, add};
}

void Kernels::pack(const View& to, const View& from, bool add) {
  if (to.count > 0) run_pack(pack_args(to, from, add));
}

void Kernels::pack_many(std::span<const PackOperands> all) {
  std::vector<kernels::PackArgs> args;
  for (const auto& [to, from, add] : all) args.push_back(pack_args(to, from, add));
  run_pack_many(args);
}

void Kernels::zero(const View& view) { pack(view, {}, false); }

kernels::AccumulateArgs accumulate_args(const Sum& sum, const Pieces& pieces) {
  return {.dtype = pieces.count > 0 ? pieces.own.dtype : kernels::wide_of(sum.shard.dtype),
          .shard_dtype = sum.shard.dtype,
          .shard = sum.shard.data,
          .count = sum.shard.count,
          .held = sum.held,
          .pieces = pieces.count,
          .own_index = pieces.own_index,
          .own = pieces.own.data,
          .others = pieces.others.data,
          .stride = pieces.stride,
          .scale = pieces.scale,
          .tiles = sum.tiles.get<kernels::Interval>(),
          .tile_count = sum.tiles.bytes() / std::int64_t{sizeof(kernels::Interval)},
          .norms = sum.norms.get<kernels::Norms>()};
}

void Kernels::accumulate(const Sum& sum, const Pieces& pieces) {
  require("accumulate", {&sum.shard, &sum.tiles, &sum.norms, &pieces.own, &pieces.others});
  run_accumulate(accumulate_args(sum, pieces));
}

void Kernels::fold(const View& tile_norms, const View& tiles_of, const View& norms) {
  require("norm", {&tile_norms, &tiles_of, &norms});
  run_fold({tile_norms.get<kernels::Norms>(), tiles_of.get<kernels::Interval>(), norms.count / 3,
            norms.get<double>()});
}

void Kernels::decide(const DecideOperands& o) {
  require("decide", {&o.control, &o.squares, &o.factors, &o.loss_scale});
  run_decide({.control = o.control.get<kernels::Control>(),
              .parameters = o.squares.count,
              .squares = o.squares.get<double>(),
              .factors = o.factors.get<double>(),
              .loss_scale = o.loss_scale.get<double>(),
              .divisor = o.divisor,
              .max_norm = o.max_norm,
              .dynamic_scale = o.dynamic_scale});
}

void Kernels::coefficients(const CoefficientOperands& o) {
  require("coefficients", {&o.control, &o.factors, &o.groups, &o.group_of, &o.steps, &o.coefficients});
  run_coefficients({.control = o.control.get<kernels::Control>(),
                    .parameters = o.factors.count,
                    .factors = o.factors.get<double>(),
                    .groups = o.groups.get<kernels::Hyper>(),
                    .group_of = o.group_of.get<std::int32_t>(),
                    .steps = o.steps.get<std::int64_t>(),
                    .coefficients = o.coefficients.get<kernels::Coefficients<double>>()});
}

void Kernels::join_master(const View& weights, const View& residual, const View& master) {
  require("master weights", {&weights, &residual, &master});
  run_convert_master({weights.dtype, weights.data, residual.data, master.get<float>(), master.count, true,
                      residual.dtype == DType::byte});
}

void Kernels::split_master(const View& master, const View& weights, const View& residual) {
  require("master weights", {&weights, &residual, &master});
  run_convert_master({weights.dtype, weights.data, residual.data, master.get<float>(), master.count, false,
                      residual.dtype == DType::byte});
}

void Kernels::update(const UpdateOperands& o) {
  require("update",
          {&o.weights, &o.residual, &o.gradients, &o.first, &o.second, &o.segments, &o.coefficients});
  run_update({.dtype = o.weights.dtype,
              .gradient_dtype = o.gradients.dtype,
              .small = o.small,
              .weights = o.weights.data,
              .residual = o.residual.data,
              .gradients = o.gradients.data,
              .first = o.first.data,
              .second = o.second.data,
              .count = o.weights.count,
              .segments = o.segments.get<kernels::Segment>(),
              .segment_count = o.segments.bytes() / std::int64_t{sizeof(kernels::Segment)},
              .coefficients = o.coefficients.get<kernels::Coefficients<double>>()});
}

namespace {

kernels::QuantizedArgs quantized_args(Quantize format, const View& values, const View& packed) {
  TORCH_INTERNAL_ASSERT(values.count == in_whole_blocks(values.count) &&
                        packed.count == packed_bytes(format, values.count));
  const int bits = bits_of(format);
  return {values.dtype,
          bits,
          values.data,
          packed.get<std::uint8_t>(),
          packed.part(values.count * bits / 8, 0).get<float>(),
          values.count / kernels::kBlock};
}

}  // namespace

void Kernels::quantize(Quantize format, const View& values, const View& packed) {
  require("quantize", {&values, &packed});
  run_quantized(quantized_args(format, values, packed), false);
}

void Kernels::dequantize(Quantize format, const View& packed, const View& values,
                         kernels::Interval elements) {
  require("dequantize", {&values, &packed});
  run_quantized(quantized_args(format, values, packed)
                    .part(elements.begin / kernels::kBlock, in_whole_blocks(elements.end) / kernels::kBlock),
                true);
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
