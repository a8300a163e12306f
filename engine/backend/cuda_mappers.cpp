#include "engine/backend/cuda_mappers.h"

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>
#include <cuda.h>
#include <dlfcn.h>
#include <linux/mempolicy.h>
#include <sys/syscall.h>

#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {
namespace {

/// The driver is found at run time, so that the library also loads on a host without one.
template <class Function>
Function* driver_function(const char* name) {
  static void* const driver = ::dlopen("libcuda.so.1", RTLD_NOW);
  void* function = driver != nullptr ? ::dlsym(driver, name) : nullptr;
  if (function == nullptr) throw Error(text("the CUDA driver has no {}", name));
  return reinterpret_cast<Function*>(function);
}

#define SHARDLINE_DRIVER(name) driver_function<decltype(name)>(#name)
#define SHARDLINE_CHECK_DRIVER(name, ...) check_driver(#name, SHARDLINE_DRIVER(name)(__VA_ARGS__))

void check_driver(const char* call, CUresult result) {
  if (result == CUDA_SUCCESS) return;
  const char* cause = "unknown error";
  SHARDLINE_DRIVER(cuGetErrorString)(result, &cause);
  throw Error(text("{} failed: {}", call, cause));
}

class GpuMapper : public Mapper {
 public:
  explicit GpuMapper(CudaWaiter waiter) : waiter_(std::move(waiter)) {}

  void copy(const View& to, const View& from) final {
    const c10::cuda::CUDAGuard on_device(device());
    C10_CUDA_CHECK(cudaMemcpyAsync(to.data, from.data, from.bytes(), cudaMemcpyDefault,
                                   c10::cuda::getCurrentCUDAStream(device().index())));
  }

  [[nodiscard]] bool capturing() const final {
    const c10::cuda::CUDAGuard on_device(device());
    return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
  }

 protected:
  [[nodiscard]] c10::Device device() const { return waiter_.device(); }

  /// The host's NUMA node that is nearest to the device. Negative if the system does not tell.
  [[nodiscard]] int nearest_node() const {
    int node = -1;
    if (cudaDeviceGetAttribute(&node, cudaDevAttrHostNumaId, device().index()) != cudaSuccess)
      cudaGetLastError();
    return node;
  }

  /// Runs `release` when the result is dropped. Neither kind of unmapping is ordered with the streams, so
  /// it waits for the device first.
  [[nodiscard]] std::shared_ptr<void> when_idle(std::function<void()> release) const {
    return {nullptr, [waiter = waiter_, release = std::move(release)](void* /*nothing*/) {
              waiter([release] {
                if (cudaDeviceSynchronize() == cudaSuccess) release();
              });
            }};
  }

 private:
  CudaWaiter waiter_;
};

class DriverMapper final : public GpuMapper {
 public:
  DriverMapper(const CudaWaiter& waiter, bool offloaded) : GpuMapper(waiter), offloaded_(offloaded) {
    const c10::cuda::CUDAGuard on_device(device());
    C10_CUDA_CHECK(cudaFree(nullptr));  // makes the context that the driver's calls need
    gpu_.type = CU_MEM_LOCATION_TYPE_DEVICE;
    gpu_.id = static_cast<unsigned char>(device().index());
    properties_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties_.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    properties_.location = gpu_;
    if (offloaded) {
      properties_.location.type = CU_MEM_LOCATION_TYPE_HOST_NUMA;
      properties_.location.id = std::max(nearest_node(), 0);
    }
    // Where this fails, so does create(), whose error is then reported on all ranks.
    SHARDLINE_DRIVER(cuMemGetAllocationGranularity)(&granularity_, &properties_,
                                                    CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  }

  [[nodiscard]] std::int64_t granularity() const override { return static_cast<std::int64_t>(granularity_); }

  Descriptor create(std::int64_t bytes) override {
    const c10::cuda::CUDAGuard on_device(device());
    CUmemGenericAllocationHandle memory = 0;
    const auto make = [&] { return SHARDLINE_DRIVER(cuMemCreate)(&memory, bytes, &properties_, 0); };
    CUresult result = make();
    if (result == CUDA_ERROR_OUT_OF_MEMORY && !offloaded_) {
      c10::cuda::CUDACachingAllocator::emptyCache();  // it may hold the weights that this memory replaces
      result = make();
      TORCH_CHECK_WITH(OutOfMemoryError, result != CUDA_ERROR_OUT_OF_MEMORY, "CUDA out of memory. ", device(),
                       " has no room for ", bytes_text(static_cast<double>(bytes)), " more of the weights.");
    }
    check_driver(offloaded_ ? "pinning host memory" : "cuMemCreate", result);
    // The descriptor keeps the memory, and later the mappings do.
    const auto release = c10::make_scope_exit([&] { SHARDLINE_DRIVER(cuMemRelease)(memory); });
    int handle = -1;
    SHARDLINE_CHECK_DRIVER(cuMemExportToShareableHandle, &handle, memory,
                           CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    return Descriptor(handle);
  }

  View map(const std::vector<Piece>& pieces, Access access) override {
    const c10::cuda::CUDAGuard on_device(device());
    std::int64_t bytes = 0;
    for (const Piece& piece : pieces) bytes += piece.bytes;
    CUdeviceptr range = 0;
    SHARDLINE_CHECK_DRIVER(cuMemAddressReserve, &range, bytes, granularity_, 0, 0);
    const auto mapped = std::make_shared<std::vector<std::int64_t>>();
    const std::shared_ptr<void> owner = when_idle([range, bytes, mapped] {
      CUdeviceptr next = range;
      for (const std::int64_t size : *mapped)
        SHARDLINE_DRIVER(cuMemUnmap)(std::exchange(next, next + size), size);
      SHARDLINE_DRIVER(cuMemAddressFree)(range, bytes);
    });
    CUdeviceptr next = range;
    for (const Piece& piece : pieces) {
      CUmemGenericAllocationHandle memory = 0;
      // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver takes a descriptor in this form
      void* handle = reinterpret_cast<void*>(static_cast<std::uintptr_t>(piece.handle.get()));
      SHARDLINE_CHECK_DRIVER(cuMemImportFromShareableHandle, &memory, handle,
                             CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
      const auto release = c10::make_scope_exit([&] { SHARDLINE_DRIVER(cuMemRelease)(memory); });
      SHARDLINE_CHECK_DRIVER(cuMemMap, next, piece.bytes, 0, memory, 0);
      next += mapped->emplace_back(piece.bytes);
    }
    const CUmemAccessDesc right{gpu_, access == Access::read_write ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE
                                                                   : CU_MEM_ACCESS_FLAGS_PROT_READ};
    SHARDLINE_CHECK_DRIVER(cuMemSetAccess, range, bytes, &right, 1);
    // The driver may do a copy between two places in host memory on the CPU.
    const CUmemAccessDesc for_cpu{properties_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    if (offloaded_) SHARDLINE_CHECK_DRIVER(cuMemSetAccess, range, bytes, &for_cpu, 1);
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver's addresses are integers
    View view = View::over(reinterpret_cast<void*>(range), bytes, device(), owner);
    view.offloaded = offloaded_;
    return view;
  }

 private:
  bool offloaded_;
  CUmemLocation gpu_{};
  CUmemAllocationProp properties_{};
  std::size_t granularity_ = 2 << 20;
};

class PinnedMapper final : public GpuMapper {
 public:
  using GpuMapper::GpuMapper;

  [[nodiscard]] std::int64_t granularity() const override { return host_->granularity(); }

  /// Near the device, unless the user has chosen a policy or the system denies us one.
  Descriptor create(std::int64_t bytes) override {
    const int node = nearest_node();
    const std::uint64_t nodes = node >= 0 && node < 63 ? std::uint64_t{1} << node : 0;
    int policy = -1;
    ::syscall(SYS_get_mempolicy, &policy, nullptr, 0, nullptr, 0);
    const bool steers =
        policy == MPOL_DEFAULT && ::syscall(SYS_set_mempolicy, MPOL_PREFERRED, &nodes, 64) == 0;
    const auto restore = c10::make_scope_exit([&] {
      if (steers) ::syscall(SYS_set_mempolicy, MPOL_DEFAULT, nullptr, 0);
    });
    return host_->create(bytes);
  }

  View map(const std::vector<Piece>& pieces, Access access) override {
    const c10::cuda::CUDAGuard on_device(device());
    // Not every platform can pin pages that the host may only read. The host never touches these.
    const View host = host_->map(pieces, Access::read_write);
    int can_protect = 0;
    C10_CUDA_CHECK(
        cudaDeviceGetAttribute(&can_protect, cudaDevAttrHostRegisterReadOnlySupported, device().index()));
    const bool protects = access != Access::read_write && can_protect != 0;
    C10_CUDA_CHECK(cudaHostRegister(host.data, host.bytes(),
                                    cudaHostRegisterMapped | (protects ? cudaHostRegisterReadOnly : 0)));
    const std::shared_ptr<void> owner = when_idle([host] { cudaHostUnregister(host.data); });
    void* address = nullptr;
    C10_CUDA_CHECK(cudaHostGetDevicePointer(&address, host.data, 0));
    View view = View::over(address, host.bytes(), device(), owner);
    view.offloaded = true;
    return view;
  }

 private:
  std::unique_ptr<Mapper> host_ = host_mapper();
};

}  // namespace

std::unique_ptr<Mapper> driver_mapper(const CudaWaiter& waiter, bool offloaded) {
  return std::make_unique<DriverMapper>(waiter, offloaded);
}

std::unique_ptr<Mapper> pinned_mapper(const CudaWaiter& waiter) {
  return std::make_unique<PinnedMapper>(waiter);
}

}  // namespace shardline
