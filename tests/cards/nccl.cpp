// NCCL's calls. Every rank sends straight to each peer that needs its bytes.
#include <nccl.h>

#include <cstring>
#include <map>
#include <set>

#include "engine/util/environment.h"
#include "kernels/formats.h"
#include "tests/cards/mesh.h"

/// Never freed, so that a call on one that has ended can be refused.
struct ncclComm {
  bool blocking;
  std::shared_ptr<cards::Mesh> mesh;
  std::mutex mutex{};
  std::map<std::string, std::shared_ptr<void>> connections{};
  std::vector<std::pair<ncclDataType_t, double>> factors{};  ///< Of the operators that the user has made.
  cards::Pending launched{};
  int splits = 0;
  bool connecting = false;  ///< The next launch uses a new connection.
  std::atomic<bool> entered = false;
};

namespace cards {
namespace {

namespace formats = shardline::kernels;

constexpr std::int64_t kConnectionBytes = 1 << 20;

struct Launch {
  cudaStream_t stream;
  Exchange exchange{};
};

thread_local int group_depth = 0;
thread_local ncclResult_t group_error = ncclSuccess;
thread_local std::vector<std::pair<ncclComm_t, Launch>> grouped;
std::atomic<const char*> last_reason = "";

ncclResult_t nccl(const char* call, const std::function<void()>& body) {
  const int code = answer(call, body);
  if (code == 0) return ncclSuccess;
  last_reason = reason_for(code);
  const bool own = code == ncclInvalidUsage || code == ncclInvalidArgument;
  const ncclResult_t result = own                               ? ncclResult_t(code)
                              : code == cudaErrorIllegalAddress ? ncclInvalidArgument
                                                                : ncclUnhandledCudaError;
  if (group_depth > 0 && group_error == ncclSuccess) group_error = result;
  return result;
}

std::shared_ptr<Mesh> mesh_of(ncclComm_t comm) {
  require(comm != nullptr, ncclInvalidArgument, "the communicator is null");
  const std::scoped_lock lock(comm->mutex);
  require(comm->mesh != nullptr, ncclInvalidArgument, "the communicator has ended");
  return comm->mesh;
}

template <class Body>
void with_element(ncclDataType_t type, const Body& body) {
  switch (type) {
    case ncclInt8: return body(std::int8_t{});
    case ncclUint8: return body(std::uint8_t{});
    case ncclInt32: return body(std::int32_t{});
    case ncclUint32: return body(std::uint32_t{});
    case ncclInt64: return body(std::int64_t{});
    case ncclUint64: return body(std::uint64_t{});
    case ncclFloat16: return body(formats::Half{});
    case ncclBfloat16: return body(formats::BFloat16{});
    case ncclFloat32: return body(float{});
    case ncclFloat64: return body(double{});
    default: throw Refusal(ncclInvalidArgument, "no such type");
  }
}

template <class T>
auto value_of(T element) {
  if constexpr (std::is_enum_v<T>) {
    return formats::widen(element);
  } else {
    return element;
  }
}

template <class T>
T element_of(auto value) {
  if constexpr (std::is_enum_v<T>) {
    return formats::narrow<T>(value);
  } else {
    return static_cast<T>(value);
  }
}

/// Rounds after each rank's term, as a ring does.
template <class T>
void reduce(T* result, const T* terms, std::size_t count, int ranks, ncclRedOp_t op, double factor) {
  using Value = decltype(value_of(T{}));
  const auto term = [&](int rank, std::size_t i) {
    return value_of(element_of<T>(value_of(terms[rank * count + i]) * static_cast<Value>(factor)));
  };
  for (std::size_t i = 0; i < count; ++i) {
    Value all = term(0, i);
    for (int rank = 1; rank < ranks; ++rank) {
      const Value next = term(rank, i);
      all = value_of(element_of<T>(op == ncclMax    ? std::max(all, next)
                                   : op == ncclMin  ? std::min(all, next)
                                   : op == ncclProd ? all * next
                                                    : all + next));
    }
    result[i] = element_of<T>(op == ncclAvg ? all / static_cast<Value>(ranks) : all);
  }
}

/// Writes one call into the launch of its group.
class Call {
 public:
  Call(const char* name, ncclComm_t comm, cudaStream_t stream, std::size_t count, ncclDataType_t type)
      : comm_(comm), mesh_(mesh_of(comm)), name_(name), count_(count), type_(type) {
    with_element(type, [&](auto element) { bytes = count * sizeof element; });
    require(mesh_->joined().wait_for(std::chrono::seconds(0)) == std::future_status::ready,
            ncclInvalidArgument, "the communicator is not ready");
    require(card_of(stream) == mesh_->card, ncclInvalidArgument, "the stream is of another card");
    auto found = std::ranges::find(grouped, comm, &std::pair<ncclComm_t, Launch>::first);
    if (found == grouped.end()) found = grouped.insert(found, {comm, {stream}});
    require(found->second.stream == stream, ncclInvalidUsage, "stand-in cards take one stream in a group");
    exchange_ = &found->second.exchange;
    label = text("{} of {} elements of type {}", name, count, static_cast<int>(type));
  }

  [[nodiscard]] int rank() const { return mesh_->rank; }
  [[nodiscard]] int size() const { return mesh_->size; }

  /// The contents of a buffer of `parts` times the count. NCCL's own check of a pointer is the first here.
  [[nodiscard]] std::byte* buffer(const void* address, int parts, bool writes) const {
    if (const int home = home_of(address); bytes > 0 && home != mesh_->card && home != kHost && home >= 0)
      throw Refusal(ncclInvalidArgument,
                    text("the buffer is on card {}, and the communicator on card {}", home, mesh_->card));
    require(address != nullptr || bytes == 0, ncclInvalidArgument, "the buffer is null");
    return static_cast<std::byte*>(Kernel(name_, mesh_->card).use(address, parts * bytes, writes));
  }

  /// Two buffers may overlap only as the call's in-place form has it.
  void require_apart(const std::byte* part, const std::byte* whole, int parts, int position) const {
    require(part == whole + position * bytes || part + bytes <= whole || whole + parts * bytes <= part,
            ncclInvalidArgument, "the buffers overlap, but not in place");
  }

  void connect(const std::string& what) const {
    const std::scoped_lock lock(comm_->mutex);
    if (size() == 1 || comm_->connections.contains(what)) return;
    comm_->connections[what] = hold({machine().serial++, mesh_->card, kConnectionBytes});
    ++machine().counts.connections;
    comm_->connecting = true;
  }

  void set_root(int root) {
    require(root >= 0 && root < size(), ncclInvalidArgument, "no such rank");
    label += text(" with root {}", root);
  }

  /// Null sends only the label.
  void send(int peer, std::byte* data) const {
    exchange_->sends.push_back({peer, label, data, data ? bytes : 0});
  }
  void receive(int peer, std::byte* data) const {
    exchange_->receives.push_back({peer, label, data, data ? bytes : 0});
  }

  void with_all(const std::function<std::byte*(int)>& to, const std::function<std::byte*(int)>& from) const {
    connect(name_);
    for (int peer = 0; peer < size(); ++peer) send(peer, to(peer)), receive(peer, from(peer));
  }

  /// `result` is null on a rank that gets none.
  void reduce_into(std::byte* result, ncclRedOp_t op, const std::function<std::byte*(int)>& to) {
    double factor = 1;
    if (op >= ncclNumOps) {
      const std::size_t made = op - ncclNumOps;
      require(made < comm_->factors.size() && comm_->factors[made].first == type_, ncclInvalidArgument,
              "the operator was not made for this communicator and type");
      factor = comm_->factors[made].second;
    }
    label += text(" by operator {}", std::min<int>(op, ncclNumOps));
    const auto terms = std::make_shared_for_overwrite<std::byte[]>(result != nullptr ? size() * bytes : 0);
    with_all(to, [&](int peer) { return result != nullptr ? terms.get() + peer * bytes : nullptr; });
    if (result == nullptr) return;
    exchange_->then.emplace_back([=, type = type_, count = count_, ranks = size()] {
      with_element(type, [&]<class T>(T) {
        reduce(reinterpret_cast<T*>(result), reinterpret_cast<const T*>(terms.get()), count, ranks, op,
               factor);
      });
    });
  }

  std::size_t bytes = 0;  ///< Of the count.
  std::string label;

 private:
  ncclComm_t comm_;
  std::shared_ptr<Mesh> mesh_;
  const char* name_;
  std::size_t count_;
  ncclDataType_t type_;
  Exchange* exchange_;
};

ncclResult_t collective(const char* name, ncclComm_t comm, cudaStream_t stream, std::size_t count,
                        ncclDataType_t type, const std::function<void(Call&)>& body) {
  ncclGroupStart();
  const ncclResult_t own = nccl(name, [&] {
    Call call(name, comm, stream, count, type);
    body(call);
  });
  const ncclResult_t all = ncclGroupEnd();
  return own != ncclSuccess ? own : all;
}

void launch(ncclComm_t comm, Launch& launch) {
  // NCCL reads this once, at its first launch.
  static const bool ordered = shardline::process_variable("NCCL_LAUNCH_ORDER_IMPLICIT") == "1";
  Counts& counts = machine().counts;
  ++counts.collectives;
  counts.unordered_launches += ordered ? 0 : 1;
  counts.launch_threads += comm->blocking ? 0 : 1;
  std::promise<void> done;
  const std::shared_future<void> ended = done.get_future();
  const std::shared_ptr<Mesh> mesh = mesh_of(comm);
  mesh->launch(std::move(launch.exchange), defer(launch.stream, ended), std::move(done));
  comm->launched = {ended};
  if (!std::exchange(comm->connecting, false) || !comm->blocking) return;
  // Connecting holds up the host until the peers have made the same call.
  comm->entered = true;
  while (ended.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready && !mesh->mistake())
    continue;
  comm->entered = false;
  require(!mesh->aborted(), ncclInvalidUsage, "the communicator was stopped while it connected");
}

ncclResult_t join(const char* call, ncclComm_t* comm, const std::string& name, int rank, int size, int card,
                  bool blocking) {
  if (const auto forced = shardline::process_variable("NCCL_COMM_BLOCKING")) blocking = forced == "1";
  const ncclResult_t result = nccl(call, [&] {
    require(rank >= 0 && rank < size, ncclInvalidArgument, "no such rank");
    const auto mesh = std::make_shared<Mesh>(name, rank, size, card >= 0 ? card : current_card());
    *comm = new ncclComm{blocking, mesh};
    if (!blocking) return;
    mesh->joined().wait();
    require(mesh->mistake() == nullptr, ncclInvalidUsage, mesh->mistake());
  });
  return result == ncclSuccess && !blocking ? ncclInProgress : result;
}

/// Ending frees device memory, which waits for the communicator's kernels.
void end(ncclComm_t comm, bool aborts) {
  if (comm == nullptr) return;
  const std::shared_ptr<Mesh> mesh = mesh_of(comm);
  machine().counts.unsafe_aborts += comm->entered ? 1 : 0;
  if (aborts) mesh->abort();
  const std::scoped_lock lock(comm->mutex);
  comm->mesh = nullptr;
  comm->connections.clear();
}

}  // namespace
}  // namespace cards

using namespace cards;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

ncclResult_t ncclGetVersion(int* version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }
const char* ncclGetLastError(ncclComm_t /*comm*/) { return last_reason; }

const char* ncclGetErrorString(ncclResult_t result) {
  constexpr std::array kNames{"no error",       "unhandled cuda error", "unhandled system error",
                              "internal error", "invalid argument",     "invalid usage"};
  return result < kNames.size() ? kNames.at(result) : "in progress";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return nccl(__func__,
              [&] { *id = {}, std::to_string(machine().serial++).copy(id->internal, sizeof id->internal); });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return join(__func__, comm, id.internal, rank, size, -1, config == nullptr || config->blocking != 0);
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(comm, size, id, rank, nullptr);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* part, ncclConfig_t* config) {
  using Choice = std::array<int, 3>;
  std::shared_ptr<Mesh> mesh;
  std::vector<Choice> all;
  Choice own{};
  *part = nullptr;
  const ncclResult_t result = nccl(__func__, [&] {
    mesh = mesh_of(comm);
    own = {color, key, mesh->rank};
    all.resize(mesh->size);
    Exchange exchange;
    for (int peer = 0; peer < mesh->size; ++peer) {
      exchange.sends.push_back({peer, "ncclCommSplit", reinterpret_cast<std::byte*>(&own), sizeof own});
      exchange.receives.push_back(
          {peer, "ncclCommSplit", reinterpret_cast<std::byte*>(&all[peer]), sizeof own});
    }
    std::promise<void> done;
    const std::future<void> ended = done.get_future();
    mesh->launch(std::move(exchange), {}, std::move(done));
    ended.wait();
    ++comm->splits;
  });
  if (result != ncclSuccess || color == NCCL_SPLIT_NOCOLOR) return result;
  std::erase_if(all, [&](const Choice& choice) { return choice[0] != color; });
  const auto rank = std::ranges::count_if(all, [&](const Choice& choice) { return choice < own; });
  const bool inherits = config == nullptr || config->blocking == NCCL_CONFIG_UNDEF_INT;
  return join(__func__, part, text("{}/{}/{}", mesh->name, comm->splits, color), static_cast<int>(rank),
              static_cast<int>(all.size()), mesh->card, inherits ? comm->blocking : config->blocking != 0);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  return nccl(__func__, [&] {
    const std::shared_ptr<Mesh> mesh = mesh_of(comm);
    const bool ready = mesh->joined().wait_for(std::chrono::milliseconds(1)) == std::future_status::ready;
    if (mesh->mistake() != nullptr) last_reason = mesh->mistake();
    *state = mesh->mistake() != nullptr ? ncclInvalidUsage : ready ? ncclSuccess : ncclInProgress;
  });
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  return nccl(__func__, [&] { *size = mesh_of(comm)->size; });
}
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return nccl(__func__, [&] { *rank = mesh_of(comm)->rank; });
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return nccl(__func__, [&] {
    mesh_of(comm);
    for (const auto& done : comm->blocking ? comm->launched : Pending()) done.wait();
  });
}
ncclResult_t ncclCommRevoke(ncclComm_t comm, int /*flags*/) {
  return nccl(__func__, [&] { mesh_of(comm)->abort(); });
}
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return nccl(__func__, [&] { end(comm, false); });
}
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  return nccl(__func__, [&] { end(comm, true); });
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
  return nccl(__func__, [&] {
    mesh_of(comm);
    require(residence == ncclScalarHostImmediate, ncclInvalidUsage,
            "stand-in cards take the scalar from the host");
    *op = ncclRedOp_t(ncclNumOps + comm->factors.size());
    with_element(type,
                 [&]<class T>(T) { comm->factors.emplace_back(type, value_of(*static_cast<T*>(scalar))); });
  });
}
ncclResult_t ncclRedOpDestroy(ncclRedOp_t /*op*/, ncclComm_t /*comm*/) { return ncclSuccess; }

ncclResult_t ncclGroupStart() { return ++group_depth, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) return nccl(__func__, [] { throw Refusal(ncclInvalidUsage, "not in a group"); });
  if (--group_depth > 0) return ncclSuccess;
  auto launches = std::exchange(grouped, {});
  if (group_error != ncclSuccess) return std::exchange(group_error, ncclSuccess);
  const ncclResult_t result = nccl(__func__, [&] {
    for (auto& [comm, each] : launches) launch(comm, each);
  });
  return result == ncclSuccess && !launches.empty() && !launches.front().first->blocking ? ncclInProgress
                                                                                         : result;
}

ncclResult_t ncclAllGather(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return collective(__func__, comm, stream, count, type, [&](Call& call) {
    std::byte* own = call.buffer(from, 1, false);
    std::byte* whole = call.buffer(to, call.size(), true);
    call.require_apart(own, whole, call.size(), call.rank());
    call.with_all([&](int) { return own; }, [&](int peer) { return whole + peer * call.bytes; });
  });
}

ncclResult_t ncclReduceScatter(const void* from, void* to, std::size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return collective(__func__, comm, stream, count, type, [&](Call& call) {
    std::byte* whole = call.buffer(from, call.size(), false);
    std::byte* own = call.buffer(to, 1, true);
    call.require_apart(own, whole, call.size(), call.rank());
    call.reduce_into(own, op, [&](int peer) { return whole + peer * call.bytes; });
  });
}

ncclResult_t ncclAllReduce(const void* from, void* to, std::size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return collective(__func__, comm, stream, count, type, [&](Call& call) {
    std::byte* own = call.buffer(from, 1, false);
    std::byte* result = call.buffer(to, 1, true);
    call.require_apart(own, result, 1, 0);
    call.reduce_into(result, op, [&](int) { return own; });
  });
}

ncclResult_t ncclReduce(const void* from, void* to, std::size_t count, ncclDataType_t type, ncclRedOp_t op,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  return collective(__func__, comm, stream, count, type, [&](Call& call) {
    call.set_root(root);
    std::byte* own = call.buffer(from, 1, false);
    call.reduce_into(call.rank() == root ? call.buffer(to, 1, true) : nullptr, op,
                     [&](int peer) { return peer == root ? own : nullptr; });
  });
}

ncclResult_t ncclBroadcast(const void* from, void* to, std::size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return collective(__func__, comm, stream, count, type, [&](Call& call) {
    call.set_root(root);
    std::byte* own = call.rank() == root ? call.buffer(from, 1, false) : nullptr;
    std::byte* result = call.buffer(to, 1, true);
    call.with_all([&](int) { return own; }, [&](int peer) { return peer == root ? result : nullptr; });
  });
}

ncclResult_t ncclBcast(void* buffer, std::size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclGather(const void* from, void* to, std::size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  return collective(__func__, comm, stream, count, type, [&](Call& call) {
    call.set_root(root);
    std::byte* own = call.buffer(from, 1, false);
    std::byte* whole = call.rank() == root ? call.buffer(to, call.size(), true) : nullptr;
    call.with_all([&](int peer) { return peer == root ? own : nullptr; },
                  [&](int peer) { return whole != nullptr ? whole + peer * call.bytes : nullptr; });
  });
}

ncclResult_t ncclAlltoAll(const void* from, void* to, std::size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  return collective(__func__, comm, stream, count, type, [&](Call& call) {
    std::byte* sent = call.buffer(from, call.size(), false);
    std::byte* received = call.buffer(to, call.size(), true);
    call.with_all([&](int peer) { return sent + peer * call.bytes; },
                  [&](int peer) { return received + peer * call.bytes; });
  });
}

ncclResult_t ncclSend(const void* from, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return collective("ncclSend or ncclRecv", comm, stream, count, type, [&](Call& call) {
    require(peer >= 0 && peer < call.size(), ncclInvalidArgument, "no such rank");
    call.connect(text("to {}", peer));
    call.send(peer, call.buffer(from, 1, false));
  });
}

ncclResult_t ncclRecv(void* to, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return collective("ncclSend or ncclRecv", comm, stream, count, type, [&](Call& call) {
    require(peer >= 0 && peer < call.size(), ncclInvalidArgument, "no such rank");
    call.connect(text("from {}", peer));
    call.receive(peer, call.buffer(to, 1, true));
  });
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
