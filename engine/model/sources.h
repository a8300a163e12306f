// How the engine sees a model, be it LibTorch's or Python's.
#pragma once

#include <ATen/core/Tensor.h>

#include "shardline/options.h"

namespace shardline {

struct StateDict;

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

/// What the classes of a model's modules say of its parameters, by their names.
struct PackingHints {
  std::vector<std::string> exempt;      ///< Such as an embedding, or the output layer.
  std::vector<std::string> transposed;  ///< A linear layer's weight that has its inputs first.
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
  /// Fills a tensor as its module would by itself. Empty if the language has no such convention.
  virtual decltype(Options::init) initializer() { return {}; }
  /// What a source of weights holds, under the model's names. Null leaves the reading to the engine.
  virtual std::shared_ptr<StateDict> weights_in(const std::filesystem::path& /*source*/) { return nullptr; }
  /// The parameters that the model needs in their own dtype when the others are cast to `precision`.
  virtual std::vector<std::string> never_cast(Precision /*precision*/) { return {}; }
  virtual PackingHints packing_hints() = 0;
  /// The bytes and scales of the weights that another library has quantised. They are never cast or trained.
  virtual std::vector<std::string> quantised_parts() { return {}; }
  /// The tensor of which this one starts as a copy, or its own name.
  virtual std::string original_of(const std::string& name) { return name; }
  /// The state of the language's own random generators.
  virtual std::string random_state() { return ""; }
  virtual void set_random_state(const std::string& /*state*/) {}
};

}  // namespace shardline
