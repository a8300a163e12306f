#include "engine/optim/sharded_optimizer.h"

namespace shardline {
namespace {

std::unique_ptr<UpdateRule> make_rule(Rule kind, const UpdateRule::Parts& parts) {
  if (kind == Rule::fused) return fused_rule(parts);
  return kind == Rule::by_slice ? slice_rule(parts) : tensor_rule(parts);
}

}  // namespace

ShardedOptimizer::ShardedOptimizer(const UpdateRule::Parts& parts, std::shared_ptr<ShardGatherer> gatherer)
    : source_(parts.source),
      index_(parts.optimizer),
      table_(parts.table),
      kind_(source_.rule()),
      rule_(make_rule(kind_, parts)),
      attributes_(source_, index_, table_, *rule_, std::move(gatherer)) {}

ShardedOptimizer::Digests ShardedOptimizer::read() {
  settings_ = Settings::read(source_, table_, index_);
  Digest digest;
  for (const std::int32_t group : settings_.group_of) digest.add(group);
  for (const kernels::Hyper& h : settings_.groups) {
    digest.add(h.algorithm, h.lr, h.weight_decay, h.beta1, h.beta2, h.eps, h.momentum, h.dampening,
               h.nesterov, h.maximize);
  }
  if (kind_ != Rule::fused) digest.add(source_.settings());
  return {digest.value(), attributes_.find_edits(settings_)};
}

std::vector<bool> ShardedOptimizer::own(std::vector<bool> parameters) const {
  for (std::size_t p = 0; p < parameters.size(); ++p)
    parameters[p] = parameters[p] && settings_.group_of[p] >= 0;
  return parameters;
}

void ShardedOptimizer::check_state(int parameter, const StateLayout& layout) const {
  require_state_fits(kind_, settings_.groups.front(), table_[parameter].name, table_[parameter].sizes,
                     layout);
}

}  // namespace shardline
