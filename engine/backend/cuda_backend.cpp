#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <nvtx3/nvToolsExt.h>

#include "engine/backend/backends.h"
#include "engine/backend/cuda_mappers.h"
#include "engine/comm/nccl_group.h"
#include "engine/util/text.h"
#include "kernels/cuda/kernels.h"

namespace shardline {
namespace {

class CudaKernels final : public Kernels {
 public:
  using Kernels::Kernels;

  [[nodiscard]] View allocate_pinned(std::int64_t bytes) const override {
    const c10::cuda::CUDAGuard on_device(device());  // pinning creates a context on the current one
    return View::of(at::empty({bytes}, at::TensorOptions(c10::kByte).pinned_memory(true)));
  }

 private:
  /// The current stream, with its device current for as long as the launch takes.
  struct Launch {
    explicit Launch(c10::Device device)
        : guard(device), stream(c10::cuda::getCurrentCUDAStream(device.index())) {}
    c10::cuda::CUDAGuard guard;
    cudaStream_t stream;
  };

  void run_pack(const kernels::PackArgs& args) override {
    kernels::cuda::pack(args, Launch(device()).stream);
  }
  void run_pack_many(std::span<const kernels::PackArgs> all) override {
    const Launch launch(device());
    std::map<DType, kernels::cuda::PackBatch> batches;
    for (const kernels::PackArgs& args : all) {
      kernels::cuda::PackBatch& batch = batches[args.dtype];
      if (batch.count == kernels::cuda::PackBatch::kMost)
        kernels::cuda::pack_many(std::exchange(batch, {}), launch.stream);
      batch.each[batch.count++] = args;
    }
    for (const auto& [dtype, batch] : batches) kernels::cuda::pack_many(batch, launch.stream);
  }
  void run_accumulate(const kernels::AccumulateArgs& args) override {
    kernels::cuda::accumulate(args, Launch(device()).stream);
  }
  void run_fold(const kernels::FoldArgs& args) override {
    kernels::cuda::fold(args, Launch(device()).stream);
  }
  void run_decide(const kernels::DecideArgs& args) override {
    kernels::cuda::decide(args, Launch(device()).stream);
  }
  void run_coefficients(const kernels::CoefficientArgs& args) override {
    kernels::cuda::coefficients(args, Launch(device()).stream);
  }
  void run_convert_master(const kernels::MasterArgs& args) override {
    kernels::cuda::convert_master(args, Launch(device()).stream);
  }
  void run_quantized(const kernels::QuantizedArgs& args, bool to_values) override {
    (to_values ? kernels::cuda::dequantize : kernels::cuda::quantize)(args, Launch(device()).stream);
  }
  void run_update(const kernels::UpdateArgs& args) override {
    kernels::cuda::update(args, Launch(device()).stream);
  }

  void run_weight_gradient(const View& to, const at::Tensor& grad_output, const at::Tensor& input,
                           bool add) override {
    const c10::cuda::CUDAGuard on_device(device());
    // Torch's handle is bound to the current stream, and follows its TF32 setting.
    kernels::cuda::gemm(at::cuda::getCurrentCUDABlasHandle(), to.dtype,
                        kernels::weight_gradient_layout(input.size(0), input.size(1), grad_output.size(1)),
                        input.const_data_ptr(), grad_output.const_data_ptr(), to.data, add);
  }
};

namespace allocator = c10::cuda::CUDACachingAllocator;

/// In torch's allocator when it last failed, with the tensor that did not fit. Unwinding frees most of them.
std::atomic<std::int64_t> wanted_bytes = 0;

void watch_for_shortage() {
  at::globalContext().lazyInitDevice(c10::kCUDA);
  static std::once_flag once;
  std::call_once(once, [] {
    if (allocator::name() != "native") return;
    allocator::attachOutOfMemoryObserver(
        [](std::int64_t device, std::size_t bytes, std::size_t, std::size_t) {
          wanted_bytes =
              allocator::getDeviceStats(static_cast<c10::DeviceIndex>(device)).allocated_bytes[0].current +
              static_cast<std::int64_t>(bytes);
        });
  });
}

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(Team job) : job_(std::move(job)) {}

  [[nodiscard]] c10::DeviceType type() const override { return c10::kCUDA; }

  [[nodiscard]] std::vector<std::string> visible_devices() const override {
    std::vector<std::string> uuids;
    for (int index = 0; index < c10::cuda::device_count(); ++index) {
      cudaDeviceProp properties{};
      C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, index));
      std::string uuid = "GPU";  // as nvidia-smi writes it
      for (int i = 0; i < 16; ++i) {
        const bool dash = i == 0 || (i >= 4 && i <= 10 && i % 2 == 0);
        uuid += text("{}{:02x}", dash ? "-" : "", static_cast<unsigned char>(properties.uuid.bytes[i]));
      }
      uuids.push_back(uuid);
    }
    return uuids;
  }

  std::unique_ptr<Streams> make_streams(c10::Device device, Watchdog& /*watchdog*/) override {
    return device_streams(device, CudaWaiter(job_, device));
  }
  std::unique_ptr<Kernels> make_kernels(c10::Device device, int rank) override {
    watch_for_shortage();
    return std::make_unique<CudaKernels>(device, rank);
  }
  std::unique_ptr<Group> make_group(const Team& team, Kernels& kernels,
                                    const GroupOptions& options) override {
    return options.network.shares_devices ? staged_group(team, kernels, options)
                                          : nccl_group(team, kernels, options);
  }
  std::unique_ptr<Mapper> make_mapper(c10::Device device, bool offloaded) override {
    return offloaded ? pinned_mapper({job_, device}) : driver_mapper({job_, device}, false);
  }
  std::unique_ptr<Mapper> make_host_sharer(c10::Device device) override {
    return driver_mapper({job_, device}, true);
  }

  [[nodiscard]] CardUse card_use(c10::Device device) const override {
    const c10::cuda::CUDAGuard on_device(device);
    std::size_t free = 0;
    std::size_t total = 0;
    if (cudaMemGetInfo(&free, &total) != cudaSuccess) return {};
    const auto stats = allocator::getDeviceStats(device.index());
    return {static_cast<std::int64_t>(total), std::max(wanted_bytes.load(), stats.allocated_bytes[0].current),
            static_cast<std::int64_t>(total - free) - stats.reserved_bytes[0].current};
  }
  void trim_memory() override { allocator::emptyCache(); }
  void push_range(const char* name) override { nvtxRangePushA(name); }
  void pop_range() override { nvtxRangePop(); }

 private:
  Team job_;
};

}  // namespace

std::shared_ptr<Backend> cuda_backend(const Team& job) { return std::make_shared<CudaBackend>(job); }

}  // namespace shardline
