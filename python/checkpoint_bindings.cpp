#include "engine/api/checkpoints.h"
#include "engine/checkpoint/manifest.h"
#include "engine/checkpoint/weights.h"
#include "python/bindings.h"
#include "python/sources.h"

namespace shardline::python {

void bind_checkpoints(py::module_& m) {
  m.def("save", &save, EngineCall());
  m.def("load", &load, EngineCall());
  m.def("export_weights", &export_weights, EngineCall());
  m.def("load_weights", [](const py::object& model, const std::filesystem::path& source) {
    const Registry registry = model_source(model)->registry(true);
    const py::gil_scoped_release released;
    read_weights(registry, source);
  });
  m.def(
      "read_extra",
      [](const std::filesystem::path& folder) {
        std::string extra;
        as_checkpoint_error("", [&] { extra = Manifest::read(folder).extra; });
        return extra;
      },
      WithoutGil());
}

}  // namespace shardline::python
