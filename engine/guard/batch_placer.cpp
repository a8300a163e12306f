#include "engine/guard/batch_placer.h"

#include "engine/util/text.h"

namespace shardline {

at::Tensor BatchPlacer::place(const at::Tensor& tensor, std::string_view field, bool audited) {
  if (is_ignored(field, options_.ignore)) {
    guard_.tolerate(tensor.device());
    return tensor;
  }
  const auto name = [&] { return field.empty() ? shape_text(tensor.sizes()) : std::string(field); };
  if (tensor.is_meta()) {
    guard_.refuse(
        text("the batch's tensor {} is on meta, and has no values to move.\nPass a real tensor, or name its "
             "field in ignore.",
             name()));
  }
  const bool cast = options_.precision != Precision::fp32 && kernel_dtype(tensor.scalar_type());
  const c10::ScalarType dtype = cast ? scalar_type(dtype_of(options_.precision)) : tensor.scalar_type();
  if (audited && dtype != tensor.scalar_type()) warn_if_rounded(tensor, dtype, name());
  const c10::Device device = guard_.device();
  if (tensor.device() == device && tensor.scalar_type() == dtype) return tensor;
  // A copy to the CPU must have ended before the model reads it.
  return tensor.to(device, dtype, !device.is_cpu());
}

void BatchPlacer::warn_if_rounded(const at::Tensor& tensor, c10::ScalarType dtype, const std::string& field) {
  if (warned_.contains(field) || tensor.layout() != c10::kStrided || tensor.is_nested()) return;
  const at::Tensor values = tensor.detach();
  if (!values.round().equal(values)) return;
  const at::Tensor rounded = values.masked_select(values.to(dtype).to(values.scalar_type()).ne(values));
  if (rounded.numel() == 0) return;
  warned_.insert(field);
  TORCH_WARN(text(
      "The batch's tensor {} holds whole numbers that {} cannot: {} becomes {}. Pass it as integers, or "
      "name its field in ignore and move it yourself.",
      field, name_of(options_.precision), rounded[0].item<double>(), rounded[0].to(dtype).item<double>()));
}

}  // namespace shardline
