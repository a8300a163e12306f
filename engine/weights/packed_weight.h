#pragma once

#include <set>

#include "engine/dispatch/dispatch.h"
#include "engine/world/job.h"

namespace shardline {

class PackedWeight;

/// What the packed weights of one engine share. It outlives the engine, as they do.
struct PackingServices {
  explicit PackingServices(const Job& job)
      : backend(job.backend), kernels(backend->make_kernels(job.device, job.team.rank())) {}

  /// Once for each cause, that `name` is no longer packed.
  void warn(const std::string& name, const char* cause);

  std::shared_ptr<Backend> backend;
  std::unique_ptr<Kernels> kernels;
  View spare;  ///< On the CPU, where new memory would cost more than the unpacking.
  std::weak_ptr<PackedWeight> last_written;
  std::set<std::string> warned;
};

/// The storage of a frozen weight whose values are packed in another tensor. It points to one of three
/// places:
///
/// - nowhere, and a request for its address throws;
/// - a scratch buffer, while an operator that reads the weight is launched. Only what that reads is unpacked;
/// - a whole copy, after a write, or for a reader that is no operator. tidy() drops that if it can.
class PackedWeight final : public Watcher, public std::enable_shared_from_this<PackedWeight> {
 public:
  struct Form {
    std::string name;
    Packing packing;
    std::vector<std::int64_t> sizes;
    c10::ScalarType dtype;
    at::Tensor bytes;  ///< Which any store may hold.
  };

  PackedWeight(std::shared_ptr<PackingServices> services, Form form)
      : services_(std::move(services)), form_(std::move(form)) {}
  /// Null unless `tensor` is all of a packed weight.
  static PackedWeight* of(const at::Tensor& tensor);
  /// From now on compiled kernels may run, which take addresses. That then unpacks a weight for good, where
  /// torch reports it.
  static void expect_compiled_code();

  /// Makes `tensor` a dense tensor on this weight.
  void bind(const at::Tensor& tensor);
  [[nodiscard]] const Form& form() const { return form_; }
  [[nodiscard]] const View& whole_copy() const { return whole_; }
  [[nodiscard]] bool is_unpacked_for_good() const { return for_good_; }
  /// Whether the bytes give the weight's present values. May wait for the device.
  [[nodiscard]] bool is_intact() const;
  /// Whether they give `values`, which lie in the weight's order.
  [[nodiscard]] bool gives(const View& values) const { return unpacks_to(form_.bytes, values); }
  /// Takes bytes of the same packing, from any device.
  void assign(const at::Tensor& bytes);

  /// Drops the whole copy if its values can be packed exactly. If they cannot, it stays for good.
  void tidy();
  /// The ranks' weights are known to be alike.
  void forget_write() { written_ = false; }

  [[nodiscard]] bool sees_views() const override { return false; }
  [[nodiscard]] bool has_values() const override { return whole_.defined(); }
  [[nodiscard]] bool holds_write() const override { return written_; }
  bool answer(const c10::OperatorHandle& op, torch::jit::Stack& stack) override;
  std::shared_ptr<void> before_use(const Use& use) override;
  void before_pointer() override;
  void before_raw_read() override;

 private:
  class Quietly;

  [[nodiscard]] std::int64_t count() const { return c10::multiply_integers(form_.sizes); }
  [[nodiscard]] c10::Storage make_storage();
  /// These have whole blocks.
  [[nodiscard]] View allocate(bool in_host_memory = false) const;
  [[nodiscard]] View take_scratch() const;
  void unpack(const at::Tensor& bytes, const View& to, kernels::Interval elements) const;
  [[nodiscard]] bool unpacks_to(const at::Tensor& bytes, const View& values) const;
  void store(const at::Tensor& bytes) const;
  void make_whole(bool in_host_memory);
  void end_use();
  void point_to(const View& memory);

  std::shared_ptr<PackingServices> services_;
  Form form_;
  View scratch_;
  View whole_;
  std::atomic<int> users_ = 0;
  bool being_written_ = false;
  bool written_ = false;
  bool lent_ = false;  ///< The whole copy's address was handed out.
  bool for_good_ = false;
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_{c10::intrusive_ptr<c10::StorageImpl>()};
  const void* address_ = nullptr;  ///< That the storage was last given.
};

}  // namespace shardline
