// Which cards a process sees, its contexts, and its errors, through the runtime, the driver and NVML.
#include <cuda.h>
#include <dlfcn.h>

#include <cstring>
#include <iostream>
#include <map>
#include <set>

#include "engine/util/process_mark.h"
#include "tests/cards/driver.h"

namespace cards {
namespace {

constexpr int kNvmlTooSmall = 7;

thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;
thread_local std::pair<int, const char*> last_refusal{0, nullptr};
std::atomic<std::uint32_t> contexts = 0;
std::array<std::atomic<std::uint32_t>, kMostCards> enabled_peers;

std::string uuid_of(int card) { return text("GPU-57a4d1{:02x}-0000-0000-0000-000000000000", card); }

/// CUDA_VISIBLE_DEVICES ends at its first entry that names no card.
std::vector<int> visible_cards(int count) {
  std::vector<int> cards;
  const char* mask = std::getenv("CUDA_VISIBLE_DEVICES");
  for (int card = 0; mask == nullptr && card < count; ++card) cards.push_back(card);
  for (const std::string& entry : shardline::split_at(mask != nullptr ? mask : "", ',')) {
    std::vector<int> named;
    for (int card = 0; card < count; ++card) {
      if (entry == std::to_string(card) || (entry.starts_with("GPU-") && uuid_of(card).starts_with(entry)))
        named.push_back(card);
    }
    if (named.size() != 1) break;
    if (std::ranges::count(cards, named.front()) > 0) return {};
    cards.push_back(named.front());
  }
  return cards;
}

/// In a process with torch's CUDA side, puts the CPU's kernels in the place of ATen's CUDA ones.
void load_operators() {
  if (::dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD) == nullptr) return;
  Dl_info self{};
  ::dladdr(reinterpret_cast<void*>(&load_operators), &self);
  if (::dlopen((std::filesystem::canonical(self.dli_fname).parent_path() / OPERATORS).c_str(), RTLD_NOW))
    return;
  std::cerr << "with-cards: " << ::dlerror() << "\nRun `make cards` with the torch that this command uses.\n";
  std::abort();
}

struct Started {
  Machine* machine = Machine::current();
  std::vector<int> cards = visible_cards(machine != nullptr ? machine->cards : 0);
  shardline::ProcessMark process;
};

const Started& started() {
  static const auto* const state = (load_operators(), new Started);
  require(!state->process.inherited(), cudaErrorInitializationError,
          "CUDA was started before this process was forked");
  require(!state->cards.empty(), cudaErrorNoDevice, "no card is visible");
  return *state;
}

int attribute(cudaDeviceAttr which) {
  switch (static_cast<int>(which)) {
    case cudaDevAttrComputeCapabilityMajor: return 8;
    case cudaDevAttrMultiProcessorCount:
    case cudaDevAttrUnifiedAddressing:
    case cudaDevAttrCanMapHostMemory:
    case cudaDevAttrHostRegisterSupported:
    case cudaDevAttrHostRegisterReadOnlySupported:
    case cudaDevAttrCanUseHostPointerForRegisteredMem:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED: return 1;
    case cudaDevAttrHostNumaId: return machine().host_allocations ? 0 : -1;
    default: return 0;
  }
}

struct KernelNames {
  std::mutex mutex;
  std::vector<std::pair<const void*, const char*>> all;

  static KernelNames& instance() {
    static auto* const names = new KernelNames;
    return *names;
  }
};

}  // namespace

Machine& machine() { return *started().machine; }

int card_of(int device) {
  if (device >= 0 && device < std::ssize(started().cards)) return started().cards[device];
  throw Refusal(cudaErrorInvalidDevice, text("invalid device ordinal {}", device));
}

int device_of(int card) {
  const std::vector<int>& cards = started().cards;
  const auto found = std::ranges::find(cards, card);
  return found != cards.end() ? static_cast<int>(found - cards.begin()) : -1;
}

int current_card() {
  const int card = card_of(current_device);
  contexts |= 1U << card;
  return card;
}

bool has_enabled_peer(int card, int peer) { return (enabled_peers.at(card) >> peer & 1U) != 0; }

int answer(const char* call, const std::function<void()>& body) {
  try {
    body();
    return 0;
  } catch (const Refusal& refusal) {
    // Callers may keep the pointer for ever.
    static auto* const reasons = new std::set<std::string>;
    static std::mutex mutex;
    const std::scoped_lock lock(mutex);
    last_refusal = {refusal.code, reasons->insert(text("{} ({})", refusal.what(), call)).first->c_str()};
    return refusal.code;
  }
}

cudaError_t runtime(const char* call, const std::function<void()>& body) {
  const auto code = static_cast<cudaError_t>(answer(call, body));
  return code != cudaSuccess ? last_error = code : code;
}

const char* reason_for(int code) {
  if (code == 0) return "no error";
  return code == last_refusal.first ? last_refusal.second : "an error of the stand-in cards";
}

/// What every entry point does that no file here defines. It also prints, since callers may drop the error.
int unknown_call(const char* call, int code) {
  std::cerr << text("with-cards: stand-in cards have no {}\n", call);
  const auto refuse = [code] { throw Refusal(code, "stand-in cards lack this call"); };
  return code == cudaErrorNotSupported ? runtime(call, refuse) : answer(call, refuse);
}

}  // namespace cards

using namespace cards;

// NOLINTBEGIN(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)
extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorString(cudaError_t code) { return reason_for(code); }
const char* cudaGetErrorName(cudaError_t code) { return code == cudaSuccess ? "cudaSuccess" : "cudaError"; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  return runtime(__func__, [&] { *count = static_cast<int>(started().cards.size()); });
}

cudaError_t cudaGetDevice(int* device) {
  return runtime(__func__, [&] { started(), *device = current_device; });
}

cudaError_t cudaSetDevice(int device) {
  return runtime(__func__, [&] {
    contexts |= 1U << card_of(device);
    current_device = device;
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return runtime(__func__, [&] {
    const int card = card_of(device);
    *properties = {};
    text("stand-in card").copy(properties->name, sizeof properties->name);
    const std::array<int, 4> uuid{0x57, 0xa4, 0xd1, card};
    std::ranges::copy(uuid, properties->uuid.bytes);
    properties->pciBusID = card;
    properties->totalGlobalMem = machine().memory;
    properties->major = attribute(cudaDevAttrComputeCapabilityMajor);
    properties->multiProcessorCount = properties->unifiedAddressing = properties->canMapHostMemory = 1;
    properties->warpSize = 32;
    properties->maxThreadsPerBlock = properties->maxThreadsPerMultiProcessor = 1024;
  });
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int room, int device) {
  return runtime(__func__, [&] { std::snprintf(id, room, "0000:%02x:00.0", card_of(device)); });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int device) {
  return runtime(__func__, [&] { card_of(device), *value = attribute(which); });
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return runtime(__func__, [&] { *can = card_of(device) != card_of(peer) && machine().peer_access ? 1 : 0; });
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned /*flags*/) {
  return runtime(__func__, [&] {
    require(machine().peer_access && card_of(peer) != current_card(), cudaErrorInvalidDevice,
            "no peer access");
    require(!has_enabled_peer(current_card(), card_of(peer)), cudaErrorPeerAccessAlreadyEnabled,
            "peer access is enabled already");
    enabled_peers.at(current_card()) |= 1U << card_of(peer);
  });
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned /*version*/,
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = ::dlsym(RTLD_DEFAULT, text("{}_v2", name).c_str());
  if (*function == nullptr) *function = ::dlsym(RTLD_DEFAULT, name);
  if (status != nullptr)
    *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

// Code that nvcc compiled registers its kernels when it is loaded. None can run, but the error names it.
void** __cudaRegisterFatBinary(void* binary) { return static_cast<void**>(binary); }
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterVar() {}
unsigned __cudaPushCallConfiguration() { return 0; }
cudaError_t __cudaPopCallConfiguration() { return cudaSuccess; }
cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  return *kernel = function, cudaSuccess;
}

void __cudaRegisterFunction(void** /*binary*/, const char* function, char* /*on_device*/, const char* name) {
  const std::scoped_lock lock(KernelNames::instance().mutex);
  KernelNames::instance().all.emplace_back(function, name);
}

cudaError_t __cudaLaunchKernel(const void* function) {
  auto& [mutex, names] = KernelNames::instance();
  const std::scoped_lock lock(mutex);
  const auto found = std::ranges::find(names, function, &std::pair<const void*, const char*>::first);
  const std::string name =
      text("kernel {}", found != names.end() ? found->second : "that was not registered");
  return static_cast<cudaError_t>(unknown_call(name.c_str(), cudaErrorNotSupported));
}

CUresult cuInit(unsigned /*flags*/) {
  return CUresult(answer(__func__, [] { started(); }));
}
CUresult cuDriverGetVersion(int* version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult code, const char** reason) {
  return *reason = reason_for(code), CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  return CUresult(answer(__func__, [&] { card_of(index), *device = index; }));
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  return CUresult(answer(__func__, [&] { card_of(device), *value = attribute(cudaDeviceAttr(which)); }));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  return CUresult(answer(__func__, [&] { *active = static_cast<int>(contexts >> card_of(device) & 1U); }));
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return CUresult(answer(__func__, [&] {
    const int card = card_of(current_device);
    *context = (contexts >> card & 1U) != 0 ? reinterpret_cast<CUcontext>(&enabled_peers.at(card)) : nullptr;
  }));
}

// torch asks for the driver's log, which stays empty.
CUresult cuLogsRegisterCallback(CUlogsCallback /*callback*/, void* /*data*/,
                                CUlogsCallbackHandle* /*handle*/) {
  return CUDA_SUCCESS;
}
CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle /*handle*/) { return CUDA_SUCCESS; }

// All else of CUPTI is unknown, so torch's profiler records the host alone.
int cuptiGetResultString(int code, const char** reason) { return *reason = reason_for(code), 0; }

// NVML sees every card and does not start CUDA, so torch asks it before a fork. A handle is a card plus one.
int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { return *count = Machine::current()->cards, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned card, std::uintptr_t* handle) { return *handle = card + 1, 0; }

int nvmlDeviceGetHandleByPciBusId_v2(const char* id, std::uintptr_t* handle) {
  return *handle = std::strtoul(std::strchr(id, ':') + 1, nullptr, 16) + 1, 0;
}

int nvmlDeviceGetUUID(std::uintptr_t handle, char* uuid, unsigned room) {
  const int length = std::snprintf(uuid, room, "%s", uuid_of(static_cast<int>(handle) - 1).c_str());
  return std::cmp_less(length, room) ? 0 : kNvmlTooSmall;
}

int nvmlDeviceGetComputeRunningProcesses(std::uintptr_t /*handle*/, unsigned* count) { return *count = 0, 0; }

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)
