#include <ATen/ops/empty.h>

#include "engine/api/checkpoints.h"
#include "engine/checkpoint/background.h"
#include "engine/checkpoint/json.h"
#include "engine/checkpoint/stored.h"
#include "engine/checkpoint/weights.h"
#include "engine/util/paths.h"
#include "python/bindings.h"
#include "python/sources.h"

namespace shardline::python {
namespace {

namespace fs = std::filesystem;

/// Python code inside a call may be interrupted. The other ranks then get a CheckpointError, but this
/// one must get its KeyboardInterrupt or SystemExit back.
template <class Result, class... Arguments>
auto keeping_interrupts(Result (*call)(Arguments...)) {
  return [call](Arguments... arguments) {
    try {
      return call(arguments...);
    } catch (const CheckpointError& error) {
      try {
        std::rethrow_if_nested(error);
      } catch (const py::error_already_set& cause) {
        const py::gil_scoped_acquire gil;
        if (!cause.matches(PyExc_Exception)) throw;
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): `error` describes it
      }
      throw;
    }
  };
}

LoadedWeights load_into(const py::object& model, const fs::path& source, const WeightsRequest& request) {
  Registry registry;
  {
    const py::gil_scoped_acquire gil;
    registry = model_source(model)->registry(true);
  }
  return read_weights(registry, source, request);
}

void write_weights(const std::map<std::string, at::Tensor>& weights, const fs::path& file) {
  Registry registry;
  for (const auto& [name, tensor] : weights) registry.parameters.push_back({name, tensor, true});
  as_checkpoint_error("", [&] { write_state_dict(state_dict_of(registry, {}), file); });
}

void bind_values(py::module_& m) {
  py::class_<Payload>(m, "Payload")
      .def(py::init<std::string, std::map<std::string, at::Tensor>>())
      .def_readonly("json", &Payload::json)
      .def_readonly("tensors", &Payload::tensors);
  py::class_<UserState>(m, "UserState")
      .def(py::init<>())
      .def_readwrite("extra", &UserState::extra)
      .def_readwrite("module_states", &UserState::module_states)
      .def_readwrite("refusal", &UserState::refusal);
  py::class_<SaveRequest>(m, "SaveRequest").def(py::init<UserState, bool, bool>());
  py::class_<ExportForm>(m, "ExportForm").def(py::init<std::int64_t, decltype(ExportForm::folder_files)>());
  py::class_<WeightsRequest>(m, "WeightsRequest")
      .def(py::init<bool, decltype(WeightsRequest::open), std::vector<std::string>>());
  py::class_<LoadedWeights>(m, "LoadedWeights")
      .def_readonly("missing_keys", &LoadedWeights::missing_keys)
      .def_readonly("unexpected_keys", &LoadedWeights::unexpected_keys)
      .def_readonly("module_states", &LoadedWeights::module_states);
  py::class_<BackgroundSave, std::shared_ptr<BackgroundSave>>(m, "BackgroundSave")
      .def(
          "wait", [](BackgroundSave& saving) { saving.wait("wait()"); }, WithoutGil())
      .def("join", &BackgroundSave::join, WithoutGil());
}

/// What Python needs to give a source the names and layouts of its model. These throw plain errors, since the
/// engine adds its own heading.
void bind_stored_weights(py::module_& m) {
  py::class_<LazyTensor>(m, "LazyTensor")
      .def(py::init([](const at::Tensor& like, std::function<at::Tensor()> read) {
        return LazyTensor{like.scalar_type(), like.sizes().vec(), std::move(read)};
      }))
      .def("on_meta",
           [](const LazyTensor& tensor) {
             const c10::ScalarType dtype = tensor.unknown_dtype.empty() ? tensor.dtype : c10::kByte;
             return at::empty(tensor.shape, at::TensorOptions(dtype).device(c10::kMeta));
           })
      .def_property_readonly(
          "readable", [](const LazyTensor& tensor) { return tensor.read && tensor.unknown_dtype.empty(); })
      .def("read", [](const LazyTensor& tensor) { return tensor.read(); }, WithoutGil());
  py::class_<StateDict>(m, "StateDict")
      .def(py::init<>())
      .def_property(
          "tensors", [](const StateDict& state) { return state.tensors; },
          [](StateDict& state, decltype(StateDict::tensors) tensors) { state.tensors = std::move(tensors); })
      .def_readonly("as_in_memory", &StateDict::as_in_memory)
      .def("scales", &StateDict::scales);
  m.def("source_path", &source_path);
  m.def("is_checkpoint", &is_checkpoint);
  m.def("read_index", &read_index, WithoutGil());
  m.def("read_json", [](const fs::path& file) {
    std::string checked;
    as_json_file(file, [&] { checked = parse_json(read_json_text(file)).dump(); });
    return checked;
  });
  m.def(
      "read_state_dict",
      [](const fs::path& source, bool masters) {
        BackgroundSave::join_all();
        return read_state_dict(source, {.masters = masters});
      },
      EngineCall());
}

}  // namespace

void bind_checkpoints(py::module_& m) {
  bind_stored_weights(m);
  bind_values(m);
  m.def("save", keeping_interrupts(&save), EngineCall());
  m.def("load", keeping_interrupts(&load), EngineCall());
  m.def("export_weights", keeping_interrupts(&export_weights), EngineCall());
  m.def("load_weights", keeping_interrupts(&load_into), EngineCall());
  m.def(
      "read_extra",
      [](const fs::path& folder) {
        Payload extra;
        as_checkpoint_error("", [&] {
          StoredCheckpoint stored = StoredCheckpoint::open(source_path(folder));
          extra = stored.read_payload(stored.manifest().extra);
        });
        return extra;
      },
      WithoutGil());
  m.def("write_weights", &write_weights, WithoutGil());
}

}  // namespace shardline::python
