#include "engine/comm/group.h"
#include "engine/util/environment.h"
#include "engine/util/text.h"
#include "kernels/cpu/kernels.h"

namespace shardline {
namespace {

class LoneGroup final : public Group {
 public:
  void reduce_scatter(const View& whole, const Sum& sum) override {
    kernels::cpu::accumulate(accumulate_args(sum, {.count = 1, .own = whole}));
  }
  void all_gather(const View& /*whole*/) override {}
  void broadcast(const View& /*bytes*/) override {}
  void all_reduce(const View& /*values*/, std::int64_t /*maxima*/) override {}
  void all_to_all(const std::vector<Transfer>& /*sends*/,
                  const std::vector<Transfer>& /*receives*/) override {}
  [[nodiscard]] std::string_view name() const override { return "none"; }
  [[nodiscard]] std::int64_t scratch_bytes() const override { return 0; }
};

class StagedGroup final : public Group {
 public:
  StagedGroup(const Team& team, Kernels& kernels, const GroupOptions& options)
      : team_(team),
        kernels_(kernels),
        host_(host_group(team, options)),
        name_(text("{} through the host", host_->name())) {}

  void reduce_scatter(const View& whole, const Sum& sum) override {
    const at::Tensor shard = sum.shard.tensor().cpu();
    host_->reduce_scatter(View::of(whole.tensor().cpu()), {View::of(shard), sum.held});
    sum.shard.tensor().copy_(shard);
    kernels_.accumulate({sum.shard, 1, sum.tiles, sum.norms}, {});
  }

  void all_gather(const View& whole) override {
    const View copy = View::allocate(c10::kCPU, whole.dtype, whole.count);
    copy.shard(team_.rank(), team_.size()).tensor().copy_(whole.shard(team_.rank(), team_.size()).tensor());
    host_->all_gather(copy);
    whole.tensor().copy_(copy.tensor());
  }

  void broadcast(const View& bytes) override {
    const at::Tensor copy = bytes.tensor().cpu();
    host_->broadcast(View::of(copy));
    bytes.tensor().copy_(copy);
  }

  void all_reduce(const View& values, std::int64_t maxima) override {
    const at::Tensor copy = values.tensor().cpu();
    host_->all_reduce(View::of(copy), maxima);
    values.tensor().copy_(copy);
  }

  void all_to_all(const std::vector<Transfer>& sends, const std::vector<Transfer>& receives) override {
    std::vector<Transfer> outgoing;
    std::vector<Transfer> incoming;
    for (const auto& [peer, bytes] : sends) outgoing.push_back({peer, View::of(bytes.tensor().cpu())});
    for (const auto& [peer, bytes] : receives)
      incoming.push_back({peer, View::allocate(c10::kCPU, bytes.dtype, bytes.count)});
    host_->all_to_all(outgoing, incoming);
    for (std::size_t i = 0; i < receives.size(); ++i)
      receives[i].bytes.tensor().copy_(incoming[i].bytes.tensor());
  }

  void reserve(std::int64_t bytes) override { host_->reserve(bytes); }
  [[nodiscard]] std::string_view name() const override { return name_; }
  [[nodiscard]] std::int64_t scratch_bytes() const override { return 0; }  // none on the device

 private:
  Team team_;
  Kernels& kernels_;
  std::unique_ptr<Group> host_;
  std::string name_;
};

}  // namespace

std::unique_ptr<Group> host_group(const Team& team, const GroupOptions& options) {
  const std::string transport = process_variable("SHARDLINE_TRANSPORT").value_or("auto");
  const bool known = transport == "auto" || transport == "gloo";
  const Reduced asked =
      team.reduce(options.start_up(), {.flags = {transport == "gloo"}, .note = known ? "" : transport});
  if (asked.note_from >= 0) {
    throw std::invalid_argument(text("SHARDLINE_TRANSPORT must be auto or gloo, not '{}'", asked.note));
  }
  if (team.size() == 1) return std::make_unique<LoneGroup>();
  if (options.network.one_machine && !asked.flags.front()) {
    if (auto group = shared_memory_group(team, options)) return group;
  }
  return gloo_group(team, options);
}

void all_reduce_by_gather(Group& group, const Team& team, const View& values, std::int64_t maxima) {
  const View all = View::allocate(c10::kCPU, DType::f64, values.count * team.size());
  std::copy_n(values.get<double>(), values.count, all.shard(team.rank(), team.size()).get<double>());
  group.all_gather(all);
  for (std::int64_t i = 0; i < values.count; ++i) {
    double result = all.get<double>()[i];
    for (int rank = 1; rank < team.size(); ++rank) {
      const double value = all.get<double>()[rank * values.count + i];
      result = i < values.count - maxima ? result + value : std::max(result, value);
    }
    values.get<double>()[i] = result;
  }
}

std::unique_ptr<Group> staged_group(const Team& team, Kernels& kernels, const GroupOptions& options) {
  return std::make_unique<StagedGroup>(team, kernels, options);
}

}  // namespace shardline
