#pragma once

#include "engine/shard/communicator.h"
#include "engine/shard/parameter_table.h"

namespace shardline {

/// Collective. The first of `tensors` whose bytes differ between rank 0 and another rank, and that
/// rank. Waits for the device.
std::optional<std::pair<int, int>> first_difference(const Team& team, const Call& call,
                                                    const std::vector<at::Tensor>& tensors);

/// Each element's owner decides its next value, so a write to a weight must be made on all ranks
/// alike. This finds the weights that were written between two steps, and compares them.
class EditCheck {
 public:
  EditCheck(const ParameterTable& table, Communicator& comm) : table_(table), comm_(comm) {}

  /// Adds frozen weights that are partitioned. Before the first watch().
  void add_frozen(const std::vector<Item>& items) { frozen_ = items; }

  /// One flag of each kind for each weight. Over all ranks, both may be set.
  struct Writes {
    std::vector<bool> written;
    std::vector<bool> unwritten;

    static void flags(auto& self, auto& visit) { visit(self.written, self.unwritten); }
  };
  [[nodiscard]] Writes report() const;
  /// Collective. Throws RankError for a weight that differs between the ranks.
  void verify(const Writes& on_any_rank);
  /// The same with an exchange of its own.
  enum class Among : std::uint8_t { all, frozen };
  void verify_now(Among weights);
  /// The ranks' weights are alike again, as after an update.
  void watch();

 private:
  struct Watched {
    std::int64_t version = 0;
    const void* storage = nullptr;
    std::int64_t times_written = 0;  ///< On all ranks at once.
  };

  [[nodiscard]] int count() const { return static_cast<int>(frozen_.size()) + table_.count(); }
  [[nodiscard]] const Item& item(int index) const {
    return index < std::ssize(frozen_) ? frozen_[index] : table_[index - static_cast<int>(frozen_.size())];
  }

  std::vector<Item> frozen_;
  const ParameterTable& table_;
  Communicator& comm_;
  std::vector<Watched> watched_;
};

}  // namespace shardline
