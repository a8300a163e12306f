// The engine's view of Python's models and optimizers, through the adapters in the package.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include "engine/model/optimizer_source.h"
#include "engine/model/sources.h"

namespace shardline::python {

/// A ParameterState, as the package takes and gives it.
using StateRow = std::tuple<at::Tensor, std::int64_t, std::string, std::map<std::string, at::Tensor>>;
StateRow row_of(const ParameterState& state);

/// Both hold their adapter weakly. A strong reference would close a cycle that Python's collector
/// cannot see, in any model that refers to its engine.
std::unique_ptr<ModelSource> model_source(const pybind11::object& adapter);
std::unique_ptr<OptimizerSource> optimizer_source(const pybind11::object& adapter);

}  // namespace shardline::python
