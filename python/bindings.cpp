#include "python/bindings.h"

#include "engine/dispatch/dispatch.h"
#include "engine/util/failure.h"
#include "shardline/errors.h"

namespace shardline::python {
namespace {

/// Torch passes on an exception that Python has raised as it is, also from autograd's threads.
void rethrow_in_python() {
  if (Py_IsInitialized() == 0) return;
  const py::gil_scoped_acquire gil;
  py::detail::try_translate_exceptions();
  throw py::error_already_set();
}

}  // namespace

void bind_errors(py::module_& m) {
  const auto base = py::register_exception<Error>(m, "Error", PyExc_RuntimeError);
  py::register_exception<PlacementError>(m, "PlacementError", base);
  py::register_exception<RankError>(m, "RankError", base);
  py::register_exception<CheckpointError>(m, "CheckpointError", base);
  py::register_local_exception_translator(
      [](std::exception_ptr thrown) {  // NOLINT(performance-unnecessary-value-param)
        try {
          std::rethrow_exception(thrown);
        } catch (const c10::Error&) {
          Failure::current();                            // adds the advice on memory
          torch::translate_exception_to_python(thrown);  // keeps types such as torch.OutOfMemoryError
        }
      });
  m.def("memory_advice", &memory_advice);
  set_error_translator(&rethrow_in_python);
}

}  // namespace shardline::python

PYBIND11_MODULE(_core, m) {
  shardline::python::bind_errors(m);
  shardline::python::bind_world(m);
  shardline::python::bind_reports(m);
  shardline::python::bind_engine(m);
  shardline::python::bind_checkpoints(m);
  shardline::python::bind_planning(m);
}
