// The engine's view of Python's models and optimizers, through the adapters in the package.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include "engine/model/sources.h"

namespace shardline::python {

/// Both hold their adapter weakly. A strong reference would close a cycle that Python's collector
/// cannot see, in any model that refers to its engine.
std::unique_ptr<ModelSource> model_source(const pybind11::object& adapter);
std::unique_ptr<OptimizerSource> optimizer_source(const pybind11::object& adapter);

}  // namespace shardline::python
