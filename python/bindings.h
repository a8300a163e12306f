// The parts of shardline._core. Every call that can wait releases the GIL.
#pragma once

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

namespace shardline::python {

namespace py = pybind11;

/// Turns the warnings of a call into Python's, once it has ended. So a filter that makes them errors
/// cannot stop a step half way.
class PythonWarnings {
 public:
  PythonWarnings() = default;
  PythonWarnings(const PythonWarnings&) = delete;
  PythonWarnings& operator=(const PythonWarnings&) = delete;
  // NOLINTNEXTLINE(bugprone-unsafe-to-allow-exceptions): a filter may make a warning an error
  ~PythonWarnings() noexcept(false) {
    if (std::uncaught_exceptions() > exceptions_) handler_.set_in_exception();
  }

 private:
  int exceptions_ = std::uncaught_exceptions();
  torch::PyWarningHandler handler_;
};

using WithoutGil = py::call_guard<py::gil_scoped_release>;
using EngineCall = py::call_guard<PythonWarnings, py::gil_scoped_release>;

void bind_errors(py::module_& m);
void bind_world(py::module_& m);
void bind_reports(py::module_& m);
void bind_planning(py::module_& m);
void bind_engine(py::module_& m);
void bind_checkpoints(py::module_& m);

}  // namespace shardline::python
