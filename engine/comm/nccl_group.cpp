#include "engine/comm/nccl_group.h"

#include <c10/util/Half.h>

#include "engine/comm/nccl_communicator.h"
#include "engine/comm/summing_group.h"

namespace shardline {
namespace {

ncclDataType_t nccl_type(DType dtype) {
  switch (dtype) {
    case DType::f32: return ncclFloat32;
    case DType::f64: return ncclFloat64;
    case DType::bf16: return ncclBfloat16;
    case DType::f16: return ncclFloat16;
    default: return ncclUint8;
  }
}

class NcclGroup final : public SummingGroup {
 public:
  NcclGroup(const Team& team, Kernels& kernels, const GroupOptions& options)
      : SummingGroup(team, kernels, options), nccl_(team, kernels.device(), options) {
    c10::Half factor(1.0F / static_cast<float>(divisor()));
    // The operator ends with the communicator.
    nccl_.call([&](ncclComm_t comm) {
      return ncclRedOpCreatePreMulSum(&divided_sum_, &factor, ncclFloat16, ncclScalarHostImmediate, comm);
    });
    team.together(options.start_up(), [&] { reserve(options.largest_bytes); });
    if (team.size() > 1) use_each_kind(kernels, options);
  }

  void all_gather(const View& whole) override {
    const View own = whole.shard(team().rank(), team().size());
    nccl_.launch([&](ncclComm_t comm, cudaStream_t stream) {
      return ncclAllGather(own.data, whole.data, own.bytes(), ncclUint8, comm, stream);
    });
  }

  void broadcast(const View& bytes) override {
    nccl_.launch([&](ncclComm_t comm, cudaStream_t stream) {
      return ncclBroadcast(bytes.data, bytes.data, bytes.bytes(), ncclUint8, 0, comm, stream);
    });
  }

  void all_reduce(const View& values, std::int64_t maxima) override {
    const std::int64_t sums = values.count - maxima;
    double* data = values.get<double>();
    nccl_.launch([&](ncclComm_t comm, cudaStream_t stream) {
      ncclGroupStart();
      ncclAllReduce(data, data, sums, ncclFloat64, ncclSum, comm, stream);
      ncclAllReduce(data + sums, data + sums, maxima, ncclFloat64, ncclMax, comm, stream);
      return ncclGroupEnd();  // also returns the first error of the calls above
    });
  }

  void all_to_all(const std::vector<Transfer>& sends, const std::vector<Transfer>& receives) override {
    if (sends.empty() && receives.empty()) return;
    nccl_.launch([&](ncclComm_t comm, cudaStream_t stream) {
      ncclGroupStart();
      for (const auto& [peer, bytes] : sends)
        ncclSend(bytes.data, bytes.bytes(), ncclUint8, peer, comm, stream);
      for (const auto& [peer, bytes] : receives)
        ncclRecv(bytes.data, bytes.bytes(), ncclUint8, peer, comm, stream);
      return ncclGroupEnd();
    });
  }

  [[nodiscard]] std::string_view name() const override { return "NCCL"; }

 private:
  /// NCCL connects, and allocates, when it first uses an algorithm, and it chooses one by the collective and
  /// its size. Left to step 1, that would come on top of the activations. These run on the caller's stream.
  void use_each_kind(Kernels& kernels, const GroupOptions& options) {
    const std::int64_t smallest = team().size() * kernels::kPack;
    View memory;
    team().together(options.start_up(),
                    [&] { memory = kernels.zeros(DType::f32, options.largest_bytes / 4); });
    for (const std::int64_t count : {smallest, memory.count / smallest * smallest}) {
      const View whole = memory.part(0, count);
      sum_shards(whole, false);
      all_gather(whole);
      broadcast(whole);
      all_reduce(whole.as(DType::f64), 1);
    }
  }

  void sum_shards(const View& whole, bool divided) override {
    const View own = whole.shard(team().rank(), team().size());
    nccl_.launch([&](ncclComm_t comm, cudaStream_t stream) {
      return ncclReduceScatter(whole.data, own.data, own.count, nccl_type(whole.dtype),
                               divided ? divided_sum_ : ncclSum, comm, stream);
    });
  }

  NcclCommunicator nccl_;
  ncclRedOp_t divided_sum_ = ncclSum;
};

}  // namespace

std::unique_ptr<Group> nccl_group(const Team& team, Kernels& kernels, const GroupOptions& options) {
  return std::make_unique<NcclGroup>(team, kernels, options);
}

}  // namespace shardline
