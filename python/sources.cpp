#include "python/sources.h"

#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "engine/checkpoint/state_dict.h"

namespace shardline::python {
namespace {

namespace py = pybind11;

/// The engine calls without the GIL, and from autograd's threads too.
class Adapter {
 public:
  explicit Adapter(const py::object& adapter) : weak_(py::weakref(adapter)) {}
  Adapter(const Adapter&) = delete;
  Adapter& operator=(const Adapter&) = delete;
  ~Adapter() {  // NOLINT(bugprone-exception-escape): taking the GIL throws only if Python is broken
    const py::gil_scoped_acquire gil;
    weak_ = py::object();
  }

  template <class Result, class... Arguments>
  Result call(const char* method, const Arguments&... arguments) const {
    const py::gil_scoped_acquire gil;
    return weak_().attr(method)(arguments...).template cast<Result>();
  }

 private:
  py::object weak_;
};

template <class... Fields>
using Rows = std::vector<std::tuple<Fields...>>;

class PythonModel final : public ModelSource {
 public:
  explicit PythonModel(const py::object& adapter) : adapter_(adapter) {}

  Registry registry(bool with_names) override {
    Registry registry;
    if (with_names) {
      using Named = Rows<std::string, at::Tensor, bool>;
      const auto [parameters, buffers] = adapter_.call<std::pair<Named, Named>>("named_tensors");
      for (const auto& [name, tensor, persistent] : parameters) {
        registry.parameters.push_back({name, tensor, persistent});
      }
      for (const auto& [name, tensor, persistent] : buffers) {
        registry.buffers.push_back({name, tensor, persistent});
      }
    } else {
      using Tensors = std::vector<at::Tensor>;
      const auto [parameters, buffers] = adapter_.call<std::pair<Tensors, Tensors>>("tensors");
      for (const at::Tensor& tensor : parameters) registry.parameters.push_back({"", tensor});
      for (const at::Tensor& tensor : buffers) registry.buffers.push_back({"", tensor});
    }
    return registry;
  }

  std::vector<LooseTensor> loose() override {
    std::vector<LooseTensor> loose;
    for (const auto& row :
         adapter_.call<Rows<std::string, at::Tensor, std::string, std::string, bool>>("loose")) {
      loose.push_back(std::make_from_tuple<LooseTensor>(row));
    }
    return loose;
  }

  Claim claim(const at::Tensor& leaf) override {
    const auto [optimized, is_parameter] = adapter_.call<std::pair<bool, bool>>("claim", leaf);
    if (optimized) return Claim::in_an_optimizer;
    return is_parameter ? Claim::orphaned_parameter : Claim::unknown;
  }

  decltype(Options::init) initializer() override {
    return [this](const std::string& name, const at::Tensor& tensor) {
      adapter_.call<void>("initialize", name, tensor);
    };
  }
  std::shared_ptr<StateDict> weights_in(const std::filesystem::path& source) override {
    // A refusal comes as text, since an exception would bring its traceback into the message.
    auto opened = adapter_.call<std::variant<std::string, StateDict>>("weights_in", source);
    if (const auto* refusal = std::get_if<std::string>(&opened)) throw Error(*refusal);
    return std::make_shared<StateDict>(std::get<StateDict>(std::move(opened)));
  }
  std::vector<std::string> never_cast(Precision precision) override {
    return adapter_.call<std::vector<std::string>>("never_cast", name_of(precision));
  }
  PackingHints packing_hints() override {
    using Names = std::vector<std::string>;
    return std::make_from_tuple<PackingHints>(adapter_.call<std::pair<Names, Names>>("packing_hints"));
  }
  std::vector<std::string> quantised_parts() override {
    return adapter_.call<std::vector<std::string>>("quantised_parts");
  }
  std::string original_of(const std::string& name) override {
    return adapter_.call<std::string>("original_of", name);
  }

  std::string random_state() override { return adapter_.call<std::string>("random_state"); }
  void set_random_state(const std::string& state) override { adapter_.call<void>("set_random_state", state); }

 private:
  Adapter adapter_;
};

std::vector<ParameterState> states_of(std::vector<StateRow> rows) {
  std::vector<ParameterState> states;
  for (StateRow& row : rows) states.push_back(std::make_from_tuple<ParameterState>(std::move(row)));
  return states;
}

class PythonOptimizer final : public OptimizerSource {
 public:
  explicit PythonOptimizer(const py::object& adapter) : adapter_(adapter) {}

  std::vector<ParameterGroup> groups() override {
    std::vector<ParameterGroup> groups;
    for (auto& [hyper, parameters] : adapter_.call<Rows<kernels::Hyper, std::vector<at::Tensor>>>("groups")) {
      groups.push_back({hyper, std::move(parameters)});
    }
    return groups;
  }

  std::string name() override { return adapter_.call<std::string>("name"); }
  Rule rule() override { return parse_rule(adapter_.call<std::string>("rule")); }
  std::uint64_t membership() override { return adapter_.call<std::uint64_t>("membership"); }

  std::vector<ParameterState> state() override {
    return states_of(adapter_.call<std::vector<StateRow>>("state"));
  }
  bool state_may_be_edited() override { return adapter_.call<bool>("state_may_be_edited"); }

  void show_state(const std::vector<ParameterState>& states) override {
    std::vector<StateRow> rows;
    for (const ParameterState& state : states) rows.push_back(row_of(state));
    adapter_.call<void>("show_state", rows);
  }

  void show_steps(const std::vector<at::Tensor>& parameters,
                  const std::vector<std::int64_t>& steps) override {
    adapter_.call<void>("show_steps", parameters, steps);
  }

  LocalStep step_local(const std::vector<at::Tensor>& own) override {
    auto [rows, note] = adapter_.call<std::pair<std::vector<StateRow>, std::string>>("step_local", own);
    return {states_of(std::move(rows)), std::move(note)};
  }
  void follow(const std::vector<std::string>& notes) override { adapter_.call<void>("follow", notes); }

  void set_local_state(const ParameterState& state) override {
    adapter_.call<void>("set_local_state", row_of(state));
  }
  void require_portable_state() override { adapter_.call<void>("require_portable_state"); }

  std::string settings() override { return adapter_.call<std::string>("settings"); }
  std::string saved_settings() override { return adapter_.call<std::string>("saved_settings"); }
  void set_settings(const std::string& json, bool dry_run) override {
    adapter_.call<void>("set_settings", json, dry_run);
  }

 private:
  Adapter adapter_;
};

}  // namespace

StateRow row_of(const ParameterState& state) {
  return {state.parameter, state.steps, state.values, state.slots};
}

std::unique_ptr<ModelSource> model_source(const py::object& adapter) {
  return std::make_unique<PythonModel>(adapter);
}

std::unique_ptr<OptimizerSource> optimizer_source(const py::object& adapter) {
  return std::make_unique<PythonOptimizer>(adapter);
}

}  // namespace shardline::python
