#include "engine/backward/reducer.h"

#include <ranges>

#include "engine/internals/torch_internals.h"

namespace shardline {
namespace {

/// A gradient's elements in the order of its parameter's.
View view_of(const at::Tensor& gradient, const Parameter& parameter) {
  if (gradient.layout() == c10::kStrided && gradient.scalar_type() == parameter.dtype &&
      gradient.strides() == parameter.strides && !gradient.is_neg() && !internals::is_lazy_zero(gradient)) {
    return View::of(gradient);
  }
  const at::Tensor dense = gradient.detach().to_dense().to(
      parameter.dtype, false, gradient.is_neg() || internals::is_lazy_zero(gradient));
  return View::of(flattened(dense, parameter.dim_order));
}

}  // namespace

void Reducer::grow() {
  for (auto b = static_cast<int>(live_.size()); b < plan_.bucket_count(); ++b) {
    live_.push_back(table_.trainable(b));
    order_.insert(order_.begin(), b);  // until a backward has been seen
  }
  hidden_.resize(table_.count(), true);
  std::vector<std::int64_t> sizes;
  for (const Parameter& parameter : table_) {
    sizes.push_back(parameter.tensor.numel() * static_cast<std::int64_t>(c10::elementSize(parameter.dtype)));
  }
  expectation_ = backend_.expect_gradients(sizes);
}

void Reducer::begin_pass(bool last) {
  communicating_ = store_.reduces(last);
  next_ = 0;
  completed_.clear();
  in_graph_.clear();
  received_.assign(table_.count(), false);
  awaited_.resize(table_.count());
  missing_.assign(plan_.bucket_count(), 0);
  for (int p = 0; p < table_.count(); ++p) {
    awaited_[p] = table_[p].tensor.requires_grad();
    for (const SliceIndex at : plan_.slices_of(p)) missing_[at.bucket] += awaited_[p] ? 1 : 0;
  }
}

void Reducer::see_graph(const std::vector<at::Tensor>& leaves) {
  if (!in_graph_.empty()) return;
  in_graph_.resize(table_.count());
  for (const at::Tensor& leaf : leaves) {
    if (const auto p = table_.index_of(leaf)) in_graph_[*p] = true;
  }
  for (int p = 0; p < table_.count(); ++p) {
    if (!awaited_[p] || in_graph_[p] || hidden_[p]) continue;
    awaited_[p] = false;
    for (const SliceIndex at : plan_.slices_of(p)) --missing_[at.bucket];
  }
}

void Reducer::receive(int parameter, const at::Tensor& gradient) {
  if (received_[parameter]) pack_held();  // two sums into one place must not share a launch
  deliver(parameter, gradient, awaited_[parameter]);
  awaited_[parameter] = false;
  received_[parameter] = true;
}

void Reducer::add(int parameter, const at::Tensor& gradient) {
  deliver(parameter, gradient, false);
  pack_held();
}

void Reducer::pack(PackOperands operands) {
  const std::int64_t most =
      kernels_.device().is_cpu() ? 0 : std::min<std::int64_t>(plan_.bucket_bytes() / 4, 16 << 20);
  // A part of a larger tensor would keep all of that alive.
  const std::int64_t bytes = operands.from.held_bytes();
  if (bytes > most / 4) return kernels_.pack(operands.to, operands.from, operands.add);
  if (held_bytes_ + bytes > most) pack_held();
  held_.push_back(std::move(operands));
  held_bytes_ += bytes;
}

void Reducer::pack_held() {
  if (held_.empty()) return;
  const std::vector<PackOperands> held = std::exchange(held_, {});
  held_bytes_ = 0;
  kernels_.pack_many(held);
  // Autograd may have made a gradient on another stream, which would get its memory again at once.
  for (const PackOperands& each : held) streams_.note_use(each.from.storage.data_ptr());
}

void Reducer::deliver(int parameter, const at::Tensor& gradient, bool completes) {
  const View values = gradient.defined() ? view_of(gradient, table_[parameter]) : View();
  // A large parameter's buckets leave one by one, last first, so that the pool need not hold all.
  for (const SliceIndex at : std::views::reverse(plan_.slices_of(parameter))) {
    if (gradient.defined()) {
      const Slice& slice = plan_.slice(at);
      const auto [target, add] = store_.claim(at);
      pack({target, values.part(slice.begin, slice.count), add});
    }
    if (completes && --missing_[at.bucket] == 0) {
      completed_.push_back(at.bucket);
      launch_ready();
    }
  }
}

bool Reducer::add_product(int parameter, const at::Tensor& grad_output, const at::Tensor& input) {
  const std::vector<SliceIndex>& slices = plan_.slices_of(parameter);
  if (slices.size() != 1 || table_[parameter].dim_order.front() != 0 || input.size(0) == 0) return false;
  const std::int64_t count = plan_.slice(slices.front()).count;
  const auto [target, add] = store_.claim(slices.front());
  if (received_[parameter]) pack_held();
  kernels_.weight_gradient(target.part(0, count), grad_output, input, add);
  kernels_.zero(target.part(count, target.count - count));
  return true;
}

void Reducer::launch_ready() {
  for (; communicating_ && !holding_ && next_ < order_.size(); ++next_) {
    const int bucket = order_[next_];
    if (!live_[bucket]) continue;
    if (missing_[bucket] > 0) return;
    pack_held();
    store_.reduce(bucket);
  }
}

bool Reducer::finish_pass() {
  for (std::size_t p = 0; p < in_graph_.size(); ++p) hidden_[p] = received_[p] && !in_graph_[p];
  std::ranges::fill(missing_, 0);
  holding_ = false;
  pack_held();
  launch_ready();
  return std::exchange(communicating_, false);
}

std::vector<int> Reducer::better_order() const {
  // A bucket that was never completed goes last, where it holds up no other.
  std::vector<int> order = completed_;
  std::vector<bool> placed(order_.size());
  for (const int bucket : completed_) placed[bucket] = true;
  std::ranges::copy_if(order_, std::back_inserter(order), [&](int bucket) { return !placed[bucket]; });
  if (order == order_) order.clear();
  return order;
}

void Reducer::reschedule(std::vector<bool> live, std::vector<int> order) {
  live_ = std::move(live);
  if (!order.empty()) order_ = std::move(order);
}

}  // namespace shardline
