#include "engine/shard/shard_gatherer.h"

#include <ATen/ops/empty.h>

#include "engine/util/text.h"

namespace shardline {
namespace {

struct Holding {
  int position = 0;
  std::vector<Run> runs;

  static void fields(auto& self, auto& visit) { visit(self.position, self.runs); }
};

}  // namespace

Call ShardGatherer::call(std::string name) const {
  return {std::move(name), comm_.call().timeout,
          "Gradients and optimizer state are partitioned, so all ranks must read or edit them together, and "
          "only some "
          "did. One rank alone may take the norm() of a gradient, after a backward outside of no_sync()."};
}

at::Tensor ShardGatherer::gather(const ShardedTensor& tensor, c10::ScalarType dtype,
                                 const std::string& name) {
  const std::vector<Holding> holdings =
      comm_.team().all_gather(call("a read of " + name), Holding{comm_.position(), tensor.runs});
  const TensorLayout& layout = tensor.layout;
  const at::Tensor flat =
      at::empty({c10::multiply_integers(layout.sizes)}, at::TensorOptions(device()).dtype(dtype));
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  std::int64_t lacking = flat.numel();  // nothing, of a tensor that each rank has for itself
  for (const Run& run : tensor.runs) lacking -= run.count;
  const bool local =
      lacking == 0 && std::ranges::none_of(holdings, [](const Holding& each) { return each.runs.empty(); });
  for (const auto& [rank, runs] : holdings) {
    for (const Run& run : runs) {
      const at::Tensor part = flat.narrow(0, run.begin, run.count);
      if (rank != comm_.position()) {
        if (!local) receives.push_back({rank, View::of(part)});
        continue;
      }
      part.copy_(tensor.read(run));
      for (int peer = 0; peer < comm_.team().size(); ++peer) {
        if (peer != rank && !local) sends.push_back({peer, View::of(part)});
      }
    }
  }
  comm_.all_to_all(std::move(sends), std::move(receives));
  return tensor_over(flat.storage(), dtype, layout.sizes, strides_for(layout.sizes, layout.dim_order));
}

void ShardGatherer::hold(std::int64_t bytes, const std::string& name) {
  constexpr std::int64_t kNegligible = 1 << 20;
  const std::int64_t held = held_ += bytes;
  if (warned_ || held < kNegligible) return;
  std::int64_t weights = 0;
  for (const Bucket& bucket : table_.plan().buckets()) weights += bucket.bytes();
  if (held < weights / 4) return;
  warned_ = true;
  TORCH_WARN(
      text("shardline has gathered {} of gradients or optimizer state on each rank, most lately {}. That "
           "memory stays "
           "until the next backward or step. Norms, scaling and elementwise edits in place gather nothing. "
           "If a new "
           "optimizer is reading the gradients, wrap the model again with it.",
           bytes_text(static_cast<double>(held)), name));
}

}  // namespace shardline
