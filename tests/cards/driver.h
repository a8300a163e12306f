// What the parts of the stand-in for CUDA and NCCL share. Work on a stream runs at once, on the calling
// thread. Only collectives run later, and other work first waits for those that it is ordered after.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <functional>
#include <future>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "engine/util/text.h"
#include "tests/cards/machine.h"

namespace cards {

using shardline::text;

/// A call that the docs of CUDA or NCCL forbid. The runtime and the driver number these errors alike.
struct Refusal : std::runtime_error {
  Refusal(int code, const std::string& reason) : std::runtime_error(reason), code(code) {}
  int code;
};

inline void require(bool holds, int code, const char* reason) {
  if (!holds) throw Refusal(code, reason);
}

// devices.cpp

/// Starts CUDA in this process. Throws in a child that was forked after that.
Machine& machine();
/// The card that the process sees under this index.
int card_of(int device);
/// Negative for a card that the process does not see.
int device_of(int card);
/// The calling thread's card, on which the process then has a context.
int current_card();
bool has_enabled_peer(int card, int peer);

/// Runs the body of an entry point, and returns the code of its Refusal, or 0.
int answer(const char* call, const std::function<void()>& body);
/// The same, and keeps the error for cudaGetLastError().
cudaError_t runtime(const char* call, const std::function<void()>& body);
/// The reason for this thread's last refusal, if it had this code.
const char* reason_for(int code);

// streams.cpp

/// Collectives that may not have ended.
using Pending = std::vector<std::shared_future<void>>;

int card_of(cudaStream_t stream);
/// Waits for all that the stream's next work comes after. Returns the stream's card.
int catch_up(cudaStream_t stream);
/// Puts a collective on the stream, and returns what it comes after.
Pending defer(cudaStream_t stream, const std::shared_future<void>& done);
void wait_for_card(int card);

// memory.cpp

/// The host cannot touch a card's memory, so its bytes lie at another address than the one that is handed
/// out.
struct Region {
  enum class Kind : std::uint8_t { allocated, mapped, pinned, registered };
  Kind kind;
  std::size_t bytes;
  std::byte* contents;
  int home;                         ///< The card that it lies on, or kHost.
  std::shared_ptr<void> holding{};  ///< Its place in the machine's accounts.
  std::uint32_t readers = 0;        ///< A bit for each card.
  std::uint32_t writers = 0;
};

/// Throws cudaErrorMemoryAllocation if the card is full. The memory counts until the result is dropped.
std::shared_ptr<void> hold(const Holding& holding);
/// Addresses that the host cannot touch, followed by as many for the contents.
std::byte* reserve_twice(std::size_t bytes);
void add_region(const void* address, Region region);
/// Visits the regions that cover the range exactly, and removes those for which `visit` returns true.
void edit_regions(const void* address, std::size_t bytes, const std::function<bool(Region&)>& visit);
/// Where the byte lies, or -1 for pageable memory.
int home_of(const void* address);
void count_moved(int from, int to, std::size_t bytes);

/// A kernel on a stream. It throws Refusal for memory that the stream's card may not use like that.
class Kernel {
 public:
  Kernel(std::string name, cudaStream_t stream);
  /// For a collective, which does not wait for the stream here.
  Kernel(std::string name, int card) : name_(std::move(name)), card_(card) {}

  /// The contents of `count` elements, which are written unless they are const. Null stays null.
  template <class T>
  T* operator()(T* address, std::int64_t count = 1) const {
    using Element = std::conditional_t<std::is_void_v<T>, char, T>;
    return static_cast<T*>(use(address, count * sizeof(Element), !std::is_const_v<T>));
  }
  [[nodiscard]] void* use(const void* address, std::size_t bytes, bool writes) const;

 private:
  std::string name_;
  int card_;
};

}  // namespace cards
