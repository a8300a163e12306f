#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/mm.h>
#include <c10/core/CPUAllocator.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include "engine/backend/backends.h"
#include "engine/backend/cpu_gemm.h"
#include "engine/backend/gradient_recycler.h"
#include "engine/util/environment.h"
#include "kernels/cpu/kernels.h"

namespace shardline {
namespace {

/// Elements worth handing to another of LibTorch's threads.
constexpr std::int64_t kGrain = 1 << 16;

class CpuKernels final : public Kernels {
 public:
  using Kernels::Kernels;

  [[nodiscard]] View allocate(DType dtype, std::int64_t count) const override {
    constexpr std::size_t kHugePage = 2 << 20;
    // What the engine keeps must not take the place of a recycled gradient.
    const c10::Storage storage({}, count * kernels::size_of(dtype), c10::GetDefaultCPUAllocator(), true);
    View view{storage, static_cast<std::byte*>(storage.mutable_data()), count, dtype};
    // Every step streams through this memory, and huge pages spare it most misses in the TLB.
    void* start = view.data;
    auto room = static_cast<std::size_t>(view.bytes());
    if (std::align(kHugePage, kHugePage, start, room) != nullptr) {
      ::madvise(start, room / kHugePage * kHugePage, MADV_HUGEPAGE);
    }
    return view;
  }

  /// The kernel zeroes a page when it is first used, so writing zeros would only be a second pass.
  [[nodiscard]] View zeros(DType dtype, std::int64_t count) override {
    View view = allocate(dtype, count);
    const View bytes = view.as(DType::byte);
    const auto page = static_cast<std::size_t>(::getpagesize());
    void* start = view.data;
    auto room = static_cast<std::size_t>(bytes.count);
    if (std::align(page, page, start, room) == nullptr ||
        ::madvise(start, room / page * page, MADV_DONTNEED) != 0)
      return zero(view), view;
    const auto tail = static_cast<std::int64_t>(room % page);
    zero(bytes.part(0, bytes.count - static_cast<std::int64_t>(room)));
    zero(bytes.part(bytes.count - tail, tail));
    return view;
  }

 private:
  void run_pack(const kernels::PackArgs& args) override {
    const std::int64_t size = kernels::size_of(args.dtype);
    at::parallel_for(0, args.padded, 4 * kGrain, [&](std::int64_t begin, std::int64_t end) {
      const std::int64_t from = std::min(begin, args.count);
      kernels::cpu::pack({args.dtype, static_cast<char*>(args.to) + begin * size,
                          static_cast<const char*>(args.from) + from * size, std::min(end, args.count) - from,
                          end - begin, args.add});
    });
  }

  void run_accumulate(const kernels::AccumulateArgs& args) override { kernels::cpu::accumulate(args); }
  void run_fold(const kernels::FoldArgs& args) override { kernels::cpu::fold(args); }
  void run_decide(const kernels::DecideArgs& args) override { kernels::cpu::decide(args); }
  void run_coefficients(const kernels::CoefficientArgs& args) override { kernels::cpu::coefficients(args); }
  void run_convert_master(const kernels::MasterArgs& args) override { kernels::cpu::convert_master(args); }

  void run_quantized(const kernels::QuantizedArgs& args, bool to_values) override {
    at::parallel_for(0, args.blocks, kGrain / kernels::kBlock, [&](std::int64_t begin, std::int64_t end) {
      (to_values ? kernels::cpu::dequantize : kernels::cpu::quantize)(args.part(begin, end));
    });
  }

  void run_update(const kernels::UpdateArgs& args) override {
    at::parallel_for(0, (args.count + kGrain - 1) / kGrain, 1, [&](std::int64_t begin, std::int64_t end) {
      kernels::cpu::update(args, begin * kGrain, std::min(end * kGrain, args.count));
    });
  }

  void run_weight_gradient(const View& to, const at::Tensor& grad_output, const at::Tensor& input,
                           bool add) override {
    at::Tensor matrix = to.tensor().view({grad_output.size(1), input.size(1)});
    if (gemm_is_emulated(input)) {
      const at::Tensor product = at::mm(grad_output.to(c10::kFloat).t(), input.to(c10::kFloat));
      add ? matrix.add_(product) : matrix.copy_(product);
    } else if (add) {
      matrix.addmm_(grad_output.t(), input);
    } else {
      at::mm_out(matrix, grad_output.t(), input);
    }
  }
};

class CpuBackend final : public Backend {
 public:
  [[nodiscard]] c10::DeviceType type() const override { return c10::kCPU; }
  [[nodiscard]] std::vector<std::string> visible_devices() const override { return {}; }

  std::unique_ptr<Streams> make_streams(c10::Device /*device*/, Watchdog& watchdog) override {
    return thread_streams([&watchdog] { watchdog.poll(); });
  }
  std::unique_ptr<Kernels> make_kernels(c10::Device device, int rank) override {
    return std::make_unique<CpuKernels>(device, rank);
  }
  std::unique_ptr<Group> make_group(const Team& team, Kernels& /*kernels*/,
                                    const GroupOptions& options) override {
    return host_group(team, options);
  }
  std::unique_ptr<Mapper> make_mapper(c10::Device /*device*/, bool /*offloaded*/) override {
    return host_mapper();
  }
  void trim_memory() override { ::malloc_trim(0); }
  std::shared_ptr<void> expect_gradients(const std::vector<std::int64_t>& sizes) override {
    return process_variable("SHARDLINE_RECYCLE_GRADIENTS") == "0" ? nullptr : recycle_cpu_gradients(sizes);
  }
};

bool onednn_says(const char* question) {
  const auto op = c10::Dispatcher::singleton().findSchema({question, ""});
  torch::jit::Stack stack;
  if (op) op->callBoxed(&stack);
  return op && stack.back().toBool();
}

}  // namespace

bool gemm_is_emulated(const at::Tensor& tensor) {
  if (!tensor.is_cpu()) return false;
  static const bool bf16 = onednn_says("mkldnn::_is_mkldnn_bf16_supported");
  static const bool fp16 = onednn_says("mkldnn::_is_mkldnn_fp16_supported");
  return (tensor.scalar_type() == c10::kBFloat16 && !bf16) || (tensor.scalar_type() == c10::kHalf && !fp16);
}

std::shared_ptr<Backend> cpu_backend() { return std::make_shared<CpuBackend>(); }

}  // namespace shardline
