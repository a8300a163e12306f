#include "engine/optim/update_rule.h"

namespace shardline {
namespace {

class FusedRule final : public UpdateRule {
 public:
  explicit FusedRule(const Parts& parts)
      : UpdateRule(parts),
        table_(parts.table),
        kernels_(parts.kernels),
        small_(table_.plan().format().small_state),
        slots_(fused_slots(parts.source.groups().front().hyper)) {}

  void grow() override {
    synchronize();
    counts_.resize(table_.count());
    loaded_.resize(table_.count());
    segments_.resize(table_.plan().bucket_count());
    steps_ = kernels_.uploaded(counts_);
    coefficients_ =
        kernels_.allocate(DType::byte, table_.count() * std::int64_t{sizeof(kernels::Coefficients<double>)});
  }

  void prepare(const Settings& settings, const std::vector<bool>& parameters) override {
    UpdateRule::prepare(settings, parameters);
    const bool has_state = std::ranges::any_of(settings.groups, &kernels::Hyper::has_state);
    for (int b = 0; b < table_.plan().bucket_count(); ++b) {
      if (!table_.holds_any(b, parameters)) continue;
      if (has_state) allocate_slots(b);
      if (segments_[b].defined()) continue;
      std::vector<kernels::Segment> segments;
      for (const Slice& slice : table_.plan().owned(b, table_.rank()))
        segments.push_back({slice.offset + slice.padded, slice.parameter, slice.begin - slice.offset});
      segments_[b] = kernels_.uploaded(segments);
    }
    const auto bytes = static_cast<std::int64_t>(settings.groups.size() * sizeof(kernels::Hyper) +
                                                 table_.count() * sizeof(std::int32_t));
    if (settings_.count != bytes) settings_ = kernels_.allocate(DType::byte, bytes);
  }

  void update(const Step& step) override {
    set_coefficients(step);
    Offloader& offloader = parts_.offloader;
    // Offloaded weights can be published only once they are home again.
    const bool publishes_at_once = !offloader.offloads().parameters;
    std::optional<Offloader::Batch> next;
    for (std::size_t i = 0; i < step.buckets.size(); ++i) {
      const int b = step.buckets[i];
      const Offloader::Batch batch = next ? std::move(*next) : prefetch(b);
      if (i + 1 < step.buckets.size()) next = prefetch(step.buckets[i + 1]);
      offloader.acquire(batch, Lane::compute);
      {
        const Timeline::Scope span(parts_.timeline, SpanKind::update, b);
        const std::vector<View>& v = batch.views;
        kernels_.update({v[0], v[1], v[2], v[3], v[4], segments_[b], coefficients_, small_});
      }
      offloader.release(batch, Lane::compute);
      if (publishes_at_once) step.publish(b);  // it is gathered while the next is updated
    }
    offloader.finish();
    if (!publishes_at_once) std::ranges::for_each(step.buckets, step.publish);
    catch_up(false);
  }

  void synchronize() override { catch_up(true); }

  [[nodiscard]] StateLayout layout(int p) const override {
    StateLayout layout;
    if (counts_[p] == 0 && !loaded_[p]) return layout;
    layout.steps = counts_[p];
    for (const std::string& name : slots_) layout.slots[name] = ShardedTensor::layout_of(table_[p]);
    return layout;
  }

  [[nodiscard]] ShardedTensor slot(int p, const std::string& name) const override {
    return parts_.state.values(p, name, encoding_of(name));
  }

  void reset(int p, const StateLayout& layout) override {
    synchronize();
    loaded_[p] = !layout.empty();
    counts_[p] = layout.empty() ? 0 : layout.steps;
    counts_edited_ = true;
    for (const SliceIndex at : table_.plan().slices_of(p)) {
      if (loaded_[p]) allocate_slots(at.bucket);
    }
    for (const OwnedSlice& slice : table_[p].owned) {
      for (const std::string& name : slots_) {
        kernels_.zero(parts_.state.part(slice, name, encoding_of(name)));
      }
    }
  }

  void count(Memory& memory) const override {
    for (const View& view : segments_) memory.scratch += view.held_bytes();
    memory.scratch += steps_.held_bytes() + coefficients_.held_bytes() + settings_.held_bytes();
  }

 private:
  /// A step that `counts_` has counted, though the device may yet skip it.
  struct Unconfirmed {
    std::shared_ptr<Outcome> outcome;
    std::vector<bool> parameters;
  };

  /// The bucket's shards, in the order of UpdateOperands.
  Offloader::Batch prefetch(int b) {
    return parts_.offloader.prefetch(b, {{parts_.masters.working_weights(b)},
                                         {parts_.masters.residuals(b)},
                                         {.home = parts_.gradients.shard(b), .written = false},
                                         {parts_.state.find(b, slots_[0])},
                                         {slots_.size() > 1 ? parts_.state.find(b, slots_[1]) : View()}});
  }

  void allocate_slots(int bucket) {
    const DType dtype = small_ ? DType::byte : kernels::wide_of(table_.plan().bucket(bucket).dtype);
    for (const std::string& name : slots_)
      parts_.state.allocate(bucket, name, dtype, table_.plan().shard_bytes(bucket).moment);
  }

  [[nodiscard]] Encoding encoding_of(const std::string& slot) const {
    if (!small_) return Encoding::none;
    return slot == slots_.front() ? Encoding::first_moment : Encoding::second_moment;
  }

  void set_coefficients(const Step& step) {
    if (std::exchange(counts_edited_, false)) kernels_.upload(steps_, counts_);
    const std::vector<kernels::Hyper>& groups = step.settings.groups;
    const auto group_bytes = static_cast<std::int64_t>(groups.size() * sizeof(kernels::Hyper));
    const View host = kernels_.allocate_pinned(settings_.count);
    std::ranges::copy(groups, host.get<kernels::Hyper>());
    auto* group_of = host.part(group_bytes, 0).get<std::int32_t>();
    Unconfirmed& counted = unconfirmed_.emplace_back(Unconfirmed{step.outcome, step.parameters});
    for (int p = 0; p < table_.count(); ++p) {
      group_of[p] = step.parameters[p] ? step.settings.group_of[p] : -1;
      counted.parameters[p] = group_of[p] >= 0 && groups[group_of[p]].has_state();
      counts_[p] += counted.parameters[p] ? 1 : 0;
    }
    settings_.tensor().copy_(host.tensor(), true);
    kernels_.coefficients({.control = parts_.control.on_device(),
                           .factors = step.factors,
                           .groups = settings_.part(0, group_bytes),
                           .group_of = settings_.part(group_bytes, settings_.count - group_bytes),
                           .steps = steps_,
                           .coefficients = coefficients_});
  }

  void catch_up(bool wait) {
    for (; !unconfirmed_.empty() && (wait || unconfirmed_.front().outcome->ready());
         unconfirmed_.pop_front()) {
      const auto& [outcome, parameters] = unconfirmed_.front();
      if (outcome->get().applied != 0) continue;
      for (std::size_t p = 0; p < parameters.size(); ++p) counts_[p] -= parameters[p] ? 1 : 0;
    }
  }

  const ParameterTable& table_;
  Kernels& kernels_;
  bool small_;
  std::vector<std::string> slots_;
  std::vector<View> segments_;
  View steps_;  ///< Each parameter's step count, which the device keeps.
  View coefficients_;
  View settings_;
  std::vector<std::int64_t> counts_;  ///< The host's copy of `steps_`.
  std::deque<Unconfirmed> unconfirmed_;
  std::vector<bool> loaded_;  ///< It has state that was loaded, whatever its count.
  bool counts_edited_ = false;
};

}  // namespace

std::unique_ptr<UpdateRule> fused_rule(const UpdateRule::Parts& parts) {
  return std::make_unique<FusedRule>(parts);
}

}  // namespace shardline
