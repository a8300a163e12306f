#include "engine/optim/shard_optimizer.h"

#include "engine/util/text.h"
#include "kernels/cpu/kernels.h"
#include "kernels/math.h"

namespace shardline {
namespace {

using kernels::Control;

template <class T>
std::int64_t bytes_of(const std::vector<T>& values) {
  return static_cast<std::int64_t>(values.size() * sizeof(T));
}

template <class T>
void upload(const View& to, const std::vector<T>& values) {
  const View host = View::allocate(c10::kCPU, DType::byte, bytes_of(values));
  std::ranges::copy(values, host.get<T>());
  to.as(DType::byte).tensor().copy_(host.tensor());
}

View on_host(const View& view) { return View::of(view.tensor().cpu()); }

template <class T>
std::vector<T> download(const View& from) {
  const View host = on_host(from);
  const std::size_t count = host.bytes() / sizeof(T);
  return {host.get<T>(), host.get<T>() + count};
}

}  // namespace

Settings Settings::read(OptimizerSource& source, const FlatParameters& parameters) {
  Settings settings{{}, std::vector<std::int32_t>(parameters.count(), -1)};
  for (const ParameterGroup& group : source.groups()) {
    for (const at::Tensor& tensor : group.parameters) {
      const auto p = parameters.index_of(tensor);
      if (!p) {
        throw std::invalid_argument(text(
            "a parameter of shape {} joined the optimizer's group {} after wrapping. Put it in the optimizer "
            "from the start and freeze it until it is needed: frozen, it costs no state.",
            shape_text(tensor.sizes()), settings.groups.size()));
      }
      settings.group_of[*p] = static_cast<std::int32_t>(settings.groups.size());
    }
    settings.groups.push_back(group.hyper);
  }
  return settings;
}

int Settings::moments() const {
  if (std::ranges::any_of(groups, &kernels::Hyper::adam)) return 2;
  return std::ranges::any_of(groups, [](const auto& group) { return group.momentum != 0; }) ? 1 : 0;
}

ShardOptimizer::ShardOptimizer(const FlatParameters& parameters, Communicator& comm, bool loss_scaled)
    : parameters_(parameters),
      comm_(comm),
      loss_scaled_(loss_scaled),
      states_(parameters.plan().bucket_count()),
      control_(comm.kernels().allocate(DType::byte, sizeof(Control))),
      steps_(comm.kernels().zeros(DType::f64, parameters.count())),
      coefficients_(comm.kernels().allocate(
          DType::byte, parameters.count() * std::int64_t{sizeof(kernels::Coefficients<double>)})),
      log_(comm, loss_scaled) {
  set_control({.loss_scale = loss_scaled ? kernels::kInitialLossScale : 1});
}

void ShardOptimizer::activate(int bucket, int moments) {
  State& state = states_[bucket];
  const Plan& plan = parameters_.plan();
  const DType dtype = plan.bucket(bucket).dtype;
  for (int m = 0; m < moments; ++m) {
    if (!state.moments.at(m).defined()) {
      state.moments.at(m) = comm_.kernels().zeros(kernels::wide_of(dtype), plan.shard_size(bucket));
    }
  }
  if (state.segments.defined()) return;
  // Zeros make the master equal to the working copy, in both formats.
  if (kernels::extra_size_of(dtype) > 0) {
    state.extra =
        comm_.kernels().zeros(dtype == DType::bf16 ? DType::bf16 : DType::f32, plan.shard_size(bucket));
  }
  std::vector<kernels::Segment> segments;
  for (const Slice& slice : plan.owned(bucket, comm_.job().team.rank())) {
    segments.push_back({slice.offset + slice.padded, slice.parameter});
  }
  state.segments = comm_.kernels().allocate(DType::byte, bytes_of(segments));
  upload(state.segments, segments);
}

void ShardOptimizer::adopt(const std::vector<PriorState>& states) {
  if (states.empty()) return;
  forget();
  std::vector<std::int64_t> counts(parameters_.count());
  for (const PriorState& state : states) {
    const auto p = parameters_.index_of(state.parameter);
    if (!p || !state.first.defined()) continue;
    const Parameter& parameter = parameters_[*p];
    counts[*p] = state.steps;
    for (const auto& [field, values] :
         {std::pair(Field::first, state.first), {Field::second, state.second}}) {
      if (!values.defined()) continue;
      if (values.sizes() != parameter.sizes) {
        throw std::invalid_argument(
            text("the optimizer's state for {} has shape {}, not {}. Load the state of this model.",
                 parameter.name, shape_text(values.sizes()), shape_text(parameter.sizes)));
      }
      const at::Tensor flat = flattened(values.to_dense(), parameter.order);
      for (const OwnedSlice& slice : parameter.owned) {
        activate(slice.bucket, static_cast<int>(field));
        write(slice.bucket, field, slice.offset, flat.narrow(0, slice.begin, slice.count));
      }
    }
  }
  set_steps(counts);
}

StepResult ShardOptimizer::decide(const Decision& decision) {
  const Settings& settings = decision.settings;
  const std::int64_t group_bytes = bytes_of(settings.groups);
  const std::int64_t bytes = group_bytes + bytes_of(settings.group_of);
  const std::shared_ptr<Outcome> outcome = log_.next(bytes);
  std::ranges::copy(settings.groups, outcome->upload().get<kernels::Hyper>());
  auto* group_of = outcome->upload().part(group_bytes, 0).get<std::int32_t>();
  for (int p = 0; p < parameters_.count(); ++p) group_of[p] = decision.used[p] ? settings.group_of[p] : -1;
  if (settings_.count != bytes) settings_ = comm_.kernels().allocate(DType::byte, bytes);
  settings_.tensor().copy_(outcome->upload().tensor(), true);

  comm_.kernels().decide({.control = control_,
                          .squares = decision.norms,
                          .groups = settings_.part(0, group_bytes),
                          .group_of = settings_.part(group_bytes, bytes - group_bytes),
                          .steps = steps_,
                          .coefficients = coefficients_,
                          .divisor = decision.divisor,
                          .max_norm = decision.max_norm.value_or(HUGE_VAL),
                          .dynamic_scale = loss_scaled_});
  outcome->fetch(control_);
  return StepResult(outcome);
}

StepResult ShardOptimizer::skip(double grad_norm) {
  const double scale = loss_scaled_ ? control().loss_scale : 1;
  return StepResult(std::make_shared<Outcome>(Control{.grad_norm = grad_norm, .loss_scale = scale}));
}

void ShardOptimizer::update(int bucket, const View& gradients) {
  const Timeline::Scope span(comm_.timeline(), SpanKind::update, bucket);
  const State& state = states_[bucket];
  comm_.kernels().update({parameters_.shard(bucket), state.extra, gradients, state.moments[0],
                          state.moments[1], state.segments, coefficients_});
}

at::Tensor ShardOptimizer::loss_scale() const {
  return control_.part(offsetof(Control, loss_scale), sizeof(double)).as(DType::f64).tensor().squeeze();
}

at::Tensor ShardOptimizer::read(int bucket, Field field, std::int64_t offset, std::int64_t count) const {
  const State& state = states_[bucket];
  if (field != Field::weight) {
    return state.moments.at(static_cast<int>(field) - 1).part(offset, count).tensor().cpu();
  }
  const View weights = on_host(parameters_.shard(bucket).part(offset, count));
  if (!state.extra.defined()) return weights.tensor().to(scalar_type(kernels::wide_of(weights.dtype)));
  const View master = View::allocate(c10::kCPU, DType::f32, count);
  kernels::cpu::join_master(weights.dtype, weights.data, on_host(state.extra.part(offset, count)).data,
                            master.get<float>(), count);
  return master.tensor();
}

void ShardOptimizer::write(int bucket, Field field, std::int64_t offset, const at::Tensor& values) {
  const State& state = states_[bucket];
  const std::int64_t count = values.numel();
  const View target =
      field == Field::weight ? parameters_.shard(bucket) : state.moments.at(static_cast<int>(field) - 1);
  if (field != Field::weight || !state.extra.defined()) {
    target.part(offset, count).tensor().copy_(values);
    return;
  }
  const View master = View::of(values.to(c10::kCPU, c10::kFloat));
  const View weights = View::allocate(c10::kCPU, target.dtype, count);
  const View extra = View::allocate(c10::kCPU, state.extra.dtype, count);
  kernels::cpu::split_master(target.dtype, master.get<float>(), weights.data, extra.data, count);
  target.part(offset, count).tensor().copy_(weights.tensor());
  // As bytes: a remainder is no number, and a copy may not keep the bits of a NaN.
  state.extra.part(offset, count).as(DType::byte).tensor().copy_(extra.as(DType::byte).tensor());
}

void ShardOptimizer::forget() {
  for (const State& state : states_) {
    for (const View& moment : state.moments) comm_.kernels().zero(moment);
  }
}

std::vector<std::int64_t> ShardOptimizer::steps() const {
  return download<std::int64_t>(steps_.as(DType::byte));
}
void ShardOptimizer::set_steps(const std::vector<std::int64_t>& steps) { upload(steps_, steps); }
Control ShardOptimizer::control() const { return download<Control>(control_).front(); }

void ShardOptimizer::set_control(const Control& control) {
  upload(control_, std::vector{control});
  log_.reset(control);
}

int ShardOptimizer::moments(int bucket) const {
  return static_cast<int>(std::ranges::count_if(states_[bucket].moments, &View::defined));
}

void ShardOptimizer::count(Memory& memory) const {
  for (const State& state : states_) {
    memory.optimizer +=
        state.extra.held_bytes() + state.moments[0].held_bytes() + state.moments[1].held_bytes();
    memory.scratch += state.segments.held_bytes();
  }
  for (const View* view : {&control_, &steps_, &coefficients_, &settings_}) {
    memory.scratch += view->held_bytes();
  }
}

}  // namespace shardline
