// The stand-in cards refuse what the docs of CUDA and NCCL refuse. These call them directly, with no engine.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <nccl.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "tests/support/cards.h"

namespace {

// NOLINTNEXTLINE(bugprone-macro-parentheses): it is a type
#define DRIVER(name) reinterpret_cast<decltype(name)*>(::dlsym(RTLD_DEFAULT, #name))

using StandInCards = OnStandInCards;

constexpr std::size_t kPage = 2 << 20;

char* allocated_on(int device, std::size_t bytes) {
  void* memory = nullptr;
  cudaSetDevice(device);
  EXPECT_EQ(cudaMalloc(&memory, bytes), cudaSuccess);
  return static_cast<char*>(memory);
}

/// A tensor that claims to be on the device, wherever its memory is.
Tensor claimed(void* memory, int device, std::int64_t bytes = 16) {
  const c10::Device on(c10::kCUDA, static_cast<c10::DeviceIndex>(device));
  return at::for_blob(memory, {bytes})
      .options(at::TensorOptions(on).dtype(c10::kByte))
      .target_device(on)
      .make_tensor();
}

CUmemAllocationProp on_card(int device) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = device;
  return properties;
}

CUresult allow(CUdeviceptr range, int device, CUmemAccess_flags flags) {
  const CUmemAccessDesc right{on_card(device).location, flags};
  return DRIVER(cuMemSetAccess)(range, kPage, &right, 1);
}

TEST_F(StandInCards, ProcessesShareACardsMemoryAndTheEndedOnesFreeIt) {
  machine().memory = 3 * kPage;
  for (int round = 0; round < 2; ++round) {
    in_processes(2, [](int rank) {
      const shardline::World world = join_on(On::gloo);
      if (rank == 0) allocated_on(0, 2 * kPage);
      world.barrier();
      void* memory = nullptr;
      EXPECT_EQ(cudaMalloc(&memory, 2 * kPage), cudaErrorMemoryAllocation);
      allocated_on(1, kPage);
      world.barrier();
    });
  }
}

TEST_F(StandInCards, AKernelTakesOnlyMemoryThatItsCardMayUseAndTheHostNone) {
  in_processes(1, [](int) {
    char* memory = allocated_on(1, 16);
    std::array<char, 16> pageable{};
    expect_error<std::runtime_error>([&] { claimed(memory, 0).zero_(); },
                                     {"illegal", "card 0 has no access", "card 1"});
    expect_error<std::runtime_error>([&] { claimed(memory, 1, 17).zero_(); }, {"past the end"});
    expect_error<std::runtime_error>([&] { claimed(pageable.data(), 1).zero_(); },
                                     {"neither a card's nor pinned"});
    expect_error<c10::Error>([&] { claimed(memory, 1) + claimed(allocated_on(0, 16), 0); },
                             {"cuda:1 and cuda:0"});
    EXPECT_EQ(::write(::memfd_create("sink", 0), memory, 1), -1);

    cudaSetDevice(0);
    ASSERT_EQ(cudaDeviceEnablePeerAccess(1, 0), cudaSuccess);
    const std::int64_t before = machine().counts.moved[0][1];
    claimed(memory, 0).zero_();
    EXPECT_EQ(machine().counts.moved[0][1] - before, 16);

    cudaEvent_t event = nullptr;
    cudaEventCreate(&event);
    cudaSetDevice(1);
    EXPECT_EQ(cudaEventRecord(event, nullptr), cudaErrorInvalidResourceHandle);
  });
}

TEST_F(StandInCards, AMappingMustBeAlignedWholeAndAllowed) {
  machine().peer_access = false;
  in_processes(1, [](int) {
    const CUmemAllocationProp properties = on_card(0);
    CUmemGenericAllocationHandle memory = 0;
    CUdeviceptr range = 0;
    int descriptor = -1;
    EXPECT_EQ(DRIVER(cuMemCreate)(&memory, 4096, &properties, 0), CUDA_ERROR_INVALID_VALUE);
    ASSERT_EQ(DRIVER(cuMemCreate)(&memory, kPage, &properties, 0), CUDA_SUCCESS);
    EXPECT_NE(DRIVER(cuMemExportToShareableHandle)(&descriptor, memory,
                                                   CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0),
              0);
    ASSERT_EQ(DRIVER(cuMemAddressReserve)(&range, 2 * kPage, 0, 0, 0), CUDA_SUCCESS);
    EXPECT_NE(DRIVER(cuMemMap)(range + 4096, kPage, 0, memory, 0), CUDA_SUCCESS);
    EXPECT_NE(DRIVER(cuMemMap)(range + 2 * kPage, kPage, 0, memory, 0), CUDA_SUCCESS);
    EXPECT_NE(allow(range, 0, CU_MEM_ACCESS_FLAGS_PROT_READ), CUDA_SUCCESS);
    ASSERT_EQ(DRIVER(cuMemMap)(range, kPage, 0, memory, 0), CUDA_SUCCESS);
    EXPECT_NE(DRIVER(cuMemMap)(range, kPage, 0, memory, 0), CUDA_SUCCESS);

    const Tensor mapped = claimed(reinterpret_cast<void*>(range), 0);  // NOLINT(performance-no-int-to-ptr)
    expect_error<std::runtime_error>([&] { mapped.sum(); }, {"no access"});
    EXPECT_EQ(allow(range, 1, CU_MEM_ACCESS_FLAGS_PROT_READ), CUDA_ERROR_INVALID_DEVICE);
    ASSERT_EQ(allow(range, 0, CU_MEM_ACCESS_FLAGS_PROT_READ), CUDA_SUCCESS);
    EXPECT_EQ(mapped.max().item<int>(), 0xff);
    expect_error<std::runtime_error>([&] { mapped.zero_(); }, {"a write to a read-only mapping"});
    expect_error<c10::Error>([&] { mapped.copy_(torch::zeros({16}, c10::kByte)); }, {"read-only"});
    EXPECT_NE(DRIVER(cuMemUnmap)(range, kPage / 2), CUDA_SUCCESS);

    DRIVER(cuMemRelease)(memory);
    const std::int64_t held = machine().used(0);
    EXPECT_EQ(DRIVER(cuMemUnmap)(range, kPage), CUDA_SUCCESS);
    EXPECT_EQ(held - machine().used(0), kPage);
  });
}

TEST_F(StandInCards, NcclRefusesAnotherCardsBufferUnequalCallsAndTwoRanksOnACard) {
  const std::string printed = in_processes(2, [](int rank) {
    const shardline::World world = join_on(On::gloo);
    char* other = allocated_on(1 - rank, 64);
    char* own = allocated_on(rank, 64);
    ncclComm_t comm = nullptr;
    ASSERT_EQ(start_nccl(world, comm), ncclSuccess);
    EXPECT_EQ(ncclAllReduce(other, other, 4, ncclFloat32, ncclSum, comm, nullptr), ncclInvalidArgument);
    EXPECT_EQ(ncclAllGather(own + 4, own, 4, ncclFloat32, comm, nullptr), ncclInvalidArgument);
    ASSERT_EQ(ncclAllReduce(own, own, 4 + rank, ncclFloat32, ncclSum, comm, nullptr), ncclSuccess);
    ncclResult_t state = ncclSuccess;
    while (state == ncclSuccess) ncclCommGetAsyncError(comm, &state);
    EXPECT_EQ(state, ncclInvalidUsage);
    EXPECT_EQ(cudaStreamQuery(nullptr), cudaErrorNotReady);
    world.barrier();
    ncclCommAbort(comm);
    EXPECT_EQ(cudaStreamSynchronize(nullptr), cudaSuccess);

    cudaSetDevice(0);
    EXPECT_EQ(start_nccl(world, comm), ncclInvalidUsage);
  });
  EXPECT_NE(printed.find("rank 0's ncclAllReduce of 4 elements"), std::string::npos) << printed;
}

TEST_F(StandInCards, AnUnknownCallOrKernelFailsByNameAndAForkedChildHasNoCuda) {
  const std::string printed = in_processes(1, [](int) {
    cudaGraph_t graph = nullptr;
    EXPECT_EQ(cudaGraphCreate(&graph, 0), cudaErrorNotSupported);
    EXPECT_EQ(cudaGetLastError(), cudaErrorNotSupported);
    const Tensor ones = torch::ones({2, 2}, torch::kCUDA);
    expect_error<c10::Error>([&] { at::batch_norm_stats(ones, 1e-5); }, {"aten::batch_norm_stats"});
    if (::fork() == 0) ::_exit(cudaSetDevice(0));
    int status = 0;
    ::wait(&status);
    EXPECT_EQ(WEXITSTATUS(status), cudaErrorInitializationError);
  });
  EXPECT_NE(printed.find("no cudaGraphCreate"), std::string::npos) << printed;
}

}  // namespace
