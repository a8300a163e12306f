// Each element's owner decides its next value, so what the user does to a weight, a gradient or optimizer
// state must be the same on all ranks. These two compare that.
#pragma once

#include <deque>

#include "engine/shard/communicator.h"
#include "engine/util/digest.h"

namespace shardline {

/// A list of edits or values, each under the name of its tensor.
class Fingerprints {
 public:
  template <class... Values>
  void add(const std::string& name, const Values&... values) {
    Digest digest;
    digest.add(values...);
    prints_.push_back({name, digest.value()});
  }
  /// A checksum of the tensor's bytes and their positions. That of a tensor on an accelerator stays there.
  void add_bytes(const std::string& name, const at::Tensor& tensor);
  /// The same for one number on an accelerator, in a single kernel.
  void add_number(const std::string& name, const at::Tensor& number);
  void append(const Fingerprints& other);
  [[nodiscard]] bool empty() const { return prints_.empty(); }

  /// The name of the first entry in which the two differ, as far as the hosts know, if any.
  [[nodiscard]] std::optional<std::string> first_unlike(const Fingerprints& other) const;
  struct Difference {
    std::string name;
    int rank;  ///< That differs from rank 0.
  };
  /// Collective. Waits for the device.
  [[nodiscard]] std::optional<Difference> compare(const Team& team, const Call& call) const;

  /// Only what the host knows travels.
  static void fields(auto& self, auto& visit) { visit(self.prints_); }

 private:
  friend class LateComparison;

  struct Print {
    std::string name;
    std::uint64_t digest = 0;
    at::Tensor on_device{};

    static void fields(auto& self, auto& visit) { visit(self.name, self.digest); }
  };
  std::vector<Print> prints_;
};

/// Compares the checksums that are on an accelerator, without holding up the host.
class LateComparison {
 public:
  LateComparison(Kernels& kernels, Communicator& comm) : kernels_(kernels), comm_(comm) {}

  /// Collective. The hosts must have agreed on the list.
  void start(const Fingerprints& fingerprints);
  /// Throws RankError, on this rank alone, for a difference among the results that have arrived.
  void check(bool waits_for_all);

 private:
  struct UnderWay {
    std::vector<std::string> names;
    at::Tensor differs;  ///< For each name, in host memory.
    std::unique_ptr<Event> arrived;
  };

  Kernels& kernels_;
  Communicator& comm_;
  std::deque<UnderWay> under_way_;
};

}  // namespace shardline
