#include "engine/shard/reducer.h"

#include <ranges>

namespace shardline {
namespace {

/// A gradient's elements in the order of its parameter's.
View view_of(const at::Tensor& gradient, const Parameter& parameter) {
  if (gradient.layout() == c10::kStrided && gradient.scalar_type() == parameter.dtype &&
      gradient.strides() == parameter.strides && !gradient.is_neg() && !gradient._is_zerotensor()) {
    return View::of(gradient);
  }
  const at::Tensor dense =
      gradient.detach().to_dense().to(parameter.dtype, false, gradient.is_neg() || gradient._is_zerotensor());
  return View::of(flattened(dense, parameter.order));
}

}  // namespace

Reducer::Reducer(const FlatParameters& parameters, GradientStore& store, Communicator& comm)
    : parameters_(parameters),
      plan_(parameters.plan()),
      store_(store),
      comm_(comm),
      used_(parameters.count()),
      awaited_(parameters.count()),
      missing_(plan_.bucket_count()) {
  for (int b = 0; b < plan_.bucket_count(); ++b) {
    live_.push_back(parameters.trainable(b));
    order_.push_back(plan_.bucket_count() - 1 - b);  // until a backward has been seen
  }
  std::vector<std::int64_t> sizes;
  for (const Parameter& parameter : parameters) {
    sizes.push_back(parameter.tensor.numel() * static_cast<std::int64_t>(c10::elementSize(parameter.dtype)));
  }
  expectation_ = comm.job().backend->expect_gradients(sizes);
}

void Reducer::begin_pass(bool last) {
  communicating_ = store_.reduces(last);
  next_ = 0;
  completed_.clear();
  std::ranges::fill(missing_, 0);
  for (int p = 0; p < parameters_.count(); ++p) {
    awaited_[p] = parameters_[p].tensor.requires_grad();
    for (const SliceIndex at : plan_.slices_of(p)) missing_[at.bucket] += awaited_[p] ? 1 : 0;
  }
}

void Reducer::receive(int parameter, const at::Tensor& gradient) {
  deliver(parameter, gradient, awaited_[parameter]);
  awaited_[parameter] = false;
}

void Reducer::add(int parameter, const at::Tensor& gradient) { deliver(parameter, gradient, false); }

void Reducer::deliver(int parameter, const at::Tensor& gradient, bool completes) {
  const View values = gradient.defined() ? view_of(gradient, parameters_[parameter]) : View();
  if (gradient.defined()) used_[parameter] = true;
  // A large parameter's buckets leave one by one, last first, so that the pool need not hold all.
  for (const SliceIndex at : std::views::reverse(plan_.slices_of(parameter))) {
    if (gradient.defined()) {
      const Slice& slice = plan_.slice(at);
      const auto [target, add] = store_.claim(at);
      comm_.kernels().pack(target, values.part(slice.begin, slice.count), add);
    }
    if (completes && --missing_[at.bucket] == 0) {
      completed_.push_back(at.bucket);
      launch_ready();
    }
  }
}

bool Reducer::add_product(int parameter, const at::Tensor& grad_output, const at::Tensor& input) {
  const std::vector<SliceIndex>& slices = plan_.slices_of(parameter);
  if (slices.size() != 1 || parameters_[parameter].order.front() != 0 || input.size(0) == 0) return false;
  const std::int64_t count = plan_.slice(slices.front()).count;
  const auto [target, add] = store_.claim(slices.front());
  comm_.kernels().weight_gradient(target.part(0, count), grad_output, input, add);
  comm_.kernels().zero(target.part(count, target.count - count));
  used_[parameter] = true;
  return true;
}

void Reducer::launch_ready() {
  for (; communicating_ && !holding_ && next_ < order_.size(); ++next_) {
    const int bucket = order_[next_];
    if (!live_[bucket]) continue;
    if (missing_[bucket] > 0) return;
    store_.reduce(bucket);
  }
}

void Reducer::finish_pass() {
  std::ranges::fill(missing_, 0);
  holding_ = false;
  launch_ready();
  communicating_ = false;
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

void Reducer::discard(int parameter, bool still_used) {
  store_.discard(parameter);
  if (!still_used) used_[parameter] = false;
}

void Reducer::clear() {
  store_.clear();
  used_.assign(used_.size(), false);
}

}  // namespace shardline
