#include "engine/backward/gradients.h"

#include "engine/shard/flags.h"
#include "engine/util/digest.h"
#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {
namespace {

/// A copy in fp32 of a piece that has 16 bits, and otherwise the piece itself.
at::Tensor widened(const at::Tensor& piece) {
  return piece.element_size() == 2 ? piece.to(c10::kFloat) : piece;
}

}  // namespace

Gradients::Gradients(const ParameterTable& table, GradientStore& store, Reducer& reducer, Kernels& kernels,
                     Communicator& comm, View loss_scale)
    : table_(table),
      store_(store),
      reducer_(reducer),
      kernels_(kernels),
      comm_(comm),
      current_loss_scale_(std::move(loss_scale)),
      loss_scale_(kernels.uploaded(std::vector{1.0}).as(DType::f64)),
      divisor_(comm.team().size()) {}

void Gradients::grow() {
  store_.grow();
  reducer_.grow();
  const View earlier =
      std::exchange(factors_, kernels_.uploaded(std::vector(table_.count(), 1.0)).as(DType::f64));
  kernels_.pack(factors_.part(0, earlier.count), earlier, false);
  for (auto* flags : {&has_factor_, &present_, &unmeasured_}) flags->resize(table_.count());
  finished_ = !earlier.defined();  // the norms have new memory
}

void Gradients::begin_pass(const BackwardCall& call) {
  fold_factors();
  if (current_loss_scale_.defined()) kernels_.pack(loss_scale_, current_loss_scale_, false);
  ++counts_.passes;
  counts_.weighted += call.options.weight ? 1 : 0;
  counts_.loss_weight += call.options.weight.value_or(0);
  finished_ = false;
  ++generation_;
  reducer_.begin_pass(call.options.last);
}

void Gradients::note_gradient(int parameter) { present_[parameter] = true; }

void Gradients::add(int parameter, const at::Tensor& gradient) {
  fold_factor(parameter);
  reducer_.add(parameter, gradient);
  note_gradient(parameter);
  finished_ = false;
}

GradientReport Gradients::report() const {
  GradientReport report{counts_, !finished_, present_, {}, {}};
  for (int b = 0; b < table_.plan().bucket_count(); ++b) {
    report.open.push_back(store_.is_open(b));
    report.trainable.push_back(table_.trainable(b));
  }
  return report;
}

void Gradients::finish(const GradientReport& agreed, std::vector<int> bucket_order) {
  reducer_.reschedule(agreed.trainable, std::move(bucket_order));
  const double own_weight = counts_.loss_weight;
  counts_ = agreed.counts;
  counts_.loss_weight = own_weight;
  present_ = agreed.present;
  divisor_ =
      counts_.weighted > 0 && agreed.counts.loss_weight > 0 ? agreed.counts.loss_weight : comm_.team().size();
  if (!agreed.unfinished) return;
  for (const int b : reducer_.order()) {
    if (agreed.open[b]) store_.reduce(b);
  }
  for (int p = 0; p < table_.count(); ++p) {
    if (unmeasured_[p]) store_.measure(p);
  }
  unmeasured_.assign(unmeasured_.size(), false);
  store_.sum_norms();
  finished_ = true;
}

void Gradients::finish(const Call& call, std::uint64_t engine) {
  GradientReport own = report();
  own.unfinished = true;
  const std::vector<int> order = table_.rank() == 0 ? reducer_.better_order() : std::vector<int>();
  const Reduced all = comm_.team().reduce(
      call, {flags_of(own), {counts_.loss_weight}, engine, order.empty() ? "" : to_wire(order)});
  if (all.dissenter >= 0) {
    throw RankError(
        text("RankError on rank {}: {} on rank {} reached another engine than on rank 0.\nUse the engines "
             "in the same order on all ranks.",
             comm_.team().rank(), call.name, all.dissenter));
  }
  FlagReader(all.flags)(own);
  own.counts.loss_weight = all.sums.front();
  finish(own, all.note.empty() ? std::vector<int>() : from_wire<std::vector<int>>(all.note));
}

void Gradients::finish_edit(const Call& call, std::uint64_t engine, std::optional<int> only) {
  Digest digest;
  digest.add(engine, only);
  if (comm_.team().reduce(call, {.digest = digest.value()}).dissenter >= 0 || !only)
    return finish(call, engine);
  store_.measure(*only);
  store_.sum_norms(*only);
  unmeasured_[*only] = false;
  finished_ = true;
}

at::Tensor Gradients::unscale() const { return loss_scale_.tensor().mul(divisor_).reciprocal_(); }

void Gradients::fold_factor(int parameter) {
  if (!has_factor_[parameter]) return;
  const at::Tensor factor = factors_.part(parameter, 1).tensor();
  for (const OwnedSlice& slice : table_[parameter].owned) {
    const at::Tensor piece = store_.piece(slice).tensor();
    piece.copy_(widened(piece).mul_(factor.squeeze()));
  }
  factor.fill_(1);
  has_factor_[parameter] = false;
  unmeasured_[parameter] = true;
  finished_ = false;
}

void Gradients::fold_factors() {
  for (int p = 0; p < table_.count() && any_factor_; ++p) fold_factor(p);
  any_factor_ = false;
}

ShardedTensor Gradients::values(int parameter) {
  const auto piece = [this, parameter](Run part) {
    const OwnedSlice& slice = table_[parameter].slice_at(part.begin);
    return store_.piece(slice).part(part.begin - slice.begin, part.count).tensor();
  };
  ShardedTensor values = ShardedTensor::like(table_[parameter]);
  values.read = [this, parameter, piece](Run part) {
    return widened(piece(part)).mul(unscale().mul_(factors_.part(parameter, 1).tensor()).squeeze());
  };
  values.write = [this, parameter, piece](std::int64_t begin, const at::Tensor& written) {
    TORCH_INTERNAL_ASSERT(!has_factor_[parameter]);
    const at::Tensor stored = piece({begin, written.numel()});
    stored.copy_(widened(stored).copy_(written).mul_(loss_scale_.tensor().mul(divisor_).squeeze()));
    unmeasured_[parameter] = true;
    finished_ = false;
  };
  return values;
}

at::Tensor Gradients::norms(double order) {
  const at::Tensor all = store_.norms().tensor().view({3, -1});
  // The largest element ignores NaN, and the sum of magnitudes does not.
  const at::Tensor of_sums = order == 2   ? all[0].sqrt()
                             : order == 1 ? all[1]
                                          : all[1].where(all[1].isnan(), all[2]);
  return of_sums.mul(factors_.tensor().abs()).mul_(unscale());
}

void Gradients::scale(const std::vector<bool>& parameters,
                      const std::function<void(const at::Tensor&)>& edit) {
  for_each_run(parameters, [&](int first, int count) {
    edit(factors_.part(first, count).tensor());
    std::fill_n(has_factor_.begin() + first, count, true);
    any_factor_ = true;
  });
}

void Gradients::discard(const std::vector<bool>& parameters, bool drop) {
  // A parameter without a gradient goes too, so that its bucket can be forgotten without a pass over it.
  std::vector<bool> unneeded = parameters;
  for (int p = 0; p < table_.count() && finished_; ++p) unneeded[p] = unneeded[p] || !present_[p];
  store_.discard(unneeded);
  for_each_run(unneeded, [&](int first, int count) {
    const auto flags = has_factor_.begin() + first;
    if (std::find(flags, flags + count, true) != flags + count) factors_.part(first, count).tensor().fill_(1);
    std::fill_n(flags, count, false);
    std::fill_n(unmeasured_.begin() + first, count, false);
  });
  for (int p = 0; p < table_.count() && drop; ++p) present_[p] = present_[p] && !parameters[p];
}

void Gradients::start_over(const std::vector<bool>& carried) {
  const bool carries = std::ranges::find(carried, true) != carried.end();
  if (carries && is_scaled()) {
    // They become what passes without a loss weight would have summed under the next loss scale.
    const at::Tensor rescale = unscale().mul_(comm_.team().size());
    if (current_loss_scale_.defined()) rescale.mul_(current_loss_scale_.tensor());
    scale(carried, [&](const at::Tensor& factors) { factors.mul_(rescale); });
    if (current_loss_scale_.defined()) kernels_.pack(loss_scale_, current_loss_scale_, false);
  }
  counts_ = {.threw = counts_.threw && carries, .carried = carries};
  divisor_ = comm_.team().size();
  ++generation_;
}

Gradients::Scaling Gradients::scaling() {
  return {store_.norms().part(0, table_.count()), factors_, loss_scale_, divisor_};
}

void Gradients::count(Memory& memory) const {
  store_.count(memory);
  memory.scratch += factors_.held_bytes() + loss_scale_.held_bytes();
}

}  // namespace shardline
