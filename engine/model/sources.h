// How the engine sees a model and an optimizer, be they LibTorch's or Python's.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/arguments.h"

namespace shardline {

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
  bool persistent = true;  ///< Part of the state dict.
};

/// What `.to()` would move. A tied tensor appears under each of its names.
struct Registry {
  std::vector<NamedTensor> parameters;
  std::vector<NamedTensor> buffers;
};

/// A tensor that the model holds but `.to()` would miss.
struct LooseTensor {
  std::string name;
  at::Tensor tensor;
  std::string holder;  ///< Such as "a plain dict".
  std::string fix;     ///< Such as "Hold it in nn.ModuleDict".
  bool is_parameter = false;
};

class ModelSource {
 public:
  /// What is known of a trainable tensor outside the model.
  enum class Claim : std::uint8_t { unknown, in_an_optimizer, orphaned_parameter };

  virtual ~ModelSource() = default;
  /// Called twice a step without names, which may then be left empty.
  virtual Registry registry(bool with_names) = 0;
  /// C++ cannot look into a class's members, so only Python answers these.
  virtual std::vector<LooseTensor> loose() { return {}; }
  virtual Claim claim(const at::Tensor& /*leaf*/) { return Claim::unknown; }
  /// The state of the language's own random generators.
  virtual std::string random_state() { return ""; }
  virtual void set_random_state(const std::string& /*state*/) {}
};

struct ParameterGroup {
  kernels::Hyper hyper;
  std::vector<at::Tensor> parameters;
};

/// State that the optimizer held for a parameter.
struct PriorState {
  at::Tensor parameter;
  std::int64_t steps = 0;
  at::Tensor first;
  at::Tensor second;
};

class OptimizerSource {
 public:
  virtual ~OptimizerSource() = default;
  /// Read at each step. Throws std::invalid_argument for an optimizer that is not supported.
  virtual std::vector<ParameterGroup> groups() = 0;
  virtual std::vector<PriorState> state() = 0;
  /// Frees that state, once the engine has adopted it.
  virtual void clear_state() = 0;
  /// The groups' settings as a JSON array of objects, under the names that Python uses.
  virtual std::string settings() = 0;
  /// A dry run throws as the real one would, and changes nothing.
  virtual void set_settings(const std::string& json, bool dry_run) = 0;
};

}  // namespace shardline
