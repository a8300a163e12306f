// shardline._core. Every call that can wait releases the GIL.
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/Exceptions.h>

#include "engine/checkpoint/manifest.h"
#include "engine/checkpoint/weights.h"
#include "engine/core.h"
#include "engine/util/environment.h"
#include "engine/util/failure.h"
#include "engine/util/text.h"
#include "engine/world/join.h"
#include "python/sources.h"
#include "shardline/linear.h"

namespace shardline::python {
namespace {

namespace py = pybind11;
using namespace py::literals;
using WithoutGil = py::call_guard<py::gil_scoped_release>;
using Store = c10::intrusive_ptr<c10d::Store>;

/// The launcher's variables still give the local rank and rank 0's address, if they describe this job.
Launch launch_of_group(int rank, int size) {
  try {
    if (Launch launch = read_launch(process_variable); launch.rank == rank && launch.size == size) {
      return launch;
    }
  } catch (const std::invalid_argument&) {  // NOLINT(bugprone-empty-catch): the group has met without them
  }
  Launch launch;
  launch.launcher = "torch.distributed";
  launch.rank = rank;
  launch.size = size;
  launch.address = process_variable("MASTER_ADDR").value_or("");
  launch.sources = text("rank {} of {}", rank, size);
  return launch;
}

World join_from_python(const WorldOptions& world, const std::optional<std::tuple<Store, int, int>>& group) {
  const auto main_thread =
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
  JoinOptions options{.world = world};
  options.interrupt = [main_thread] {
    if (PyThread_get_thread_ident() != main_thread || Py_IsInitialized() == 0) return;
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  };
  if (group) {
    options.store = std::get<0>(*group);
    options.launch = launch_of_group(std::get<1>(*group), std::get<2>(*group));
  }
  const py::gil_scoped_release released;
  return join(options);
}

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
          torch::translate_exception_to_python(thrown);  // keeps types such as torch.OutOfMemoryError
        }
      });
}

void bind_world(py::module_& m) {
  py::class_<World>(m, "World")
      .def_property_readonly("rank", &World::rank)
      .def_property_readonly("size", &World::size)
      .def_property_readonly("local_rank", &World::local_rank)
      .def_property_readonly("device", &World::device)
      .def_property_readonly("store", [](const World& world) { return world.job()->network.store; })
      .def_property_readonly("shares_devices",
                             [](const World& world) { return world.job()->network.shares_devices; })
      .def_property_readonly("failed",
                             [](const World& world) { return world.job()->team.watchdog().failed(); })
      .def("barrier", &World::barrier, WithoutGil())
      .def("any", &World::any, WithoutGil())
      .def(
          "run_once",
          [](const World& world, const std::function<void()>& work, bool per_node, double timeout) {
            world.run_once(work, {per_node, timeout});
          },
          WithoutGil())
      .def("fail", &World::fail, WithoutGil());
  m.def("join", [](const std::string& devices, bool share, double timeout,
                   const std::optional<std::tuple<Store, int, int>>& group) {
    return join_from_python({devices, share, timeout}, group);
  });
}

void bind_reports(py::module_& m) {
  py::class_<StepResult>(m, "StepResult", "What a step did. On a GPU, reading it waits for the step.")
      .def_property_readonly("applied", py::cpp_function(&StepResult::applied, WithoutGil()))
      .def_property_readonly("grad_norm", py::cpp_function(&StepResult::grad_norm, WithoutGil()))
      .def_property_readonly("loss_scale", py::cpp_function(&StepResult::loss_scale, WithoutGil()))
      .def(
          "__repr__",
          [](const StepResult& r) {
            return text("StepResult(applied={}, grad_norm={})", r.applied() ? "True" : "False",
                        r.grad_norm());
          },
          WithoutGil());
  py::class_<Memory>(m, "Memory", "Bytes on one rank. Activations are not counted.")
      .def_readonly("parameters", &Memory::parameters)
      .def_readonly("gradients", &Memory::gradients)
      .def_readonly("optimizer", &Memory::optimizer)
      .def_readonly("scratch", &Memory::scratch)
      .def_readonly("total", &Memory::total)
      .def("__repr__", [](const Memory& b) {
        return text("Memory(parameters={}, gradients={}, optimizer={}, scratch={}, total={})", b.parameters,
                    b.gradients, b.optimizer, b.scratch, b.total);
      });
  py::class_<Summary::Bucket>(m, "BucketSummary")
      .def_readonly("parameters", &Summary::Bucket::parameters)
      .def_readonly("bytes", &Summary::Bucket::bytes)
      .def_readonly("communication_ms", &Summary::Bucket::communication_ms)
      .def_readonly("exposed_ms", &Summary::Bucket::exposed_ms);
  py::class_<Summary>(m, "Summary", "One rank's means per step. Print it for a table with advice.")
      .def_readonly("steps", &Summary::steps)
      .def_readonly("step_ms", &Summary::step_ms)
      .def_readonly("compute_ms", &Summary::compute_ms)
      .def_readonly("communication_ms", &Summary::communication_ms)
      .def_readonly("exposed_ms", &Summary::exposed_ms)
      .def_readonly("overlap", &Summary::overlap)
      .def_readonly("reduce_overlap", &Summary::reduce_overlap)
      .def_readonly("wire_ms", &Summary::wire_ms)
      .def_readonly("peer_wait_ms", &Summary::peer_wait_ms)
      .def_readonly("bandwidth", &Summary::bandwidth)
      .def_readonly("slowest_rank", &Summary::slowest_rank)
      .def_readonly("buckets", &Summary::buckets)
      .def_readonly("advice", &Summary::advice)
      .def("table", &Summary::table)
      .def("__repr__", &Summary::table);
  py::class_<Profile>(m, "Profile")
      .def("summary", &Profile::summary, WithoutGil())
      .def("write_trace", &Profile::write_trace, WithoutGil())
      .def("write_html", &Profile::write_html, WithoutGil());
  m.def("estimate", [](std::int64_t count, int ranks, int stage, const std::string& precision,
                       std::int64_t bucket_bytes) {
    return estimate(count, {ranks, stage, parse_precision(precision), bucket_bytes});
  });
}

struct DrainAndDelete {
  void operator()(Core* core) const {
    {
      const py::gil_scoped_release released;
      core->drain();
    }
    delete core;
  }
};

/// Core::Forward, ended by a call instead of by the collector.
struct ForwardScope {
  std::optional<Core::Forward> scope;
};

void bind_engine(py::module_& m) {
  py::class_<kernels::Hyper>(m, "Hyper")
      .def(py::init<double, double, double, double, double, double, double, bool, bool, bool, bool>(), "lr"_a,
           "weight_decay"_a, "beta1"_a = 0, "beta2"_a = 0, "eps"_a = 0, "momentum"_a = 0, "dampening"_a = 0,
           "adam"_a = false, "decoupled"_a = false, "nesterov"_a = false, "maximize"_a = false);
  py::class_<ForwardScope>(m, "ForwardScope").def("close", [](ForwardScope& forward) {
    forward.scope.reset();
  });
  py::class_<Core, std::unique_ptr<Core, DrainAndDelete>>(m, "Engine")
      .def(
          py::init([](const py::object& model, const py::object& optimizer, const World& world, int stage,
                      const std::string& precision, std::optional<double> max_grad_norm,
                      std::int64_t bucket_bytes, const std::string& overlap, double timeout,
                      const std::vector<std::string>& ignore, std::int64_t audit_steps, bool reduce_in_fp32) {
            const Options options{stage,
                                  parse_precision(precision),
                                  max_grad_norm,
                                  bucket_bytes,
                                  parse_overlap(overlap),
                                  timeout,
                                  ignore,
                                  audit_steps,
                                  reduce_in_fp32};
            auto sources = std::pair(model_source(model), optimizer_source(optimizer));
            const py::gil_scoped_release released;
            return new Core(std::move(sources.first), std::move(sources.second), world.job(), options);
          }))
      .def(
          "begin_forward",
          [](Core& core) {
            auto forward = std::make_unique<ForwardScope>();
            forward->scope.emplace(core);
            return forward;
          },
          WithoutGil())
      .def("place", &Core::place, WithoutGil())
      .def(
          "backward",
          [](Core& core, const at::Tensor& loss, bool last, std::optional<double> weight,
             const std::function<void(std::optional<at::Tensor>)>& differentiate) {
            core.backward(loss, {last, weight}, [&](const at::Tensor& seed) {
              differentiate(seed.defined() ? std::optional(seed) : std::nullopt);
            });
          },
          WithoutGil())
      .def("step", &Core::step, WithoutGil())
      .def(
          "note",
          [](const Core& core, const std::string& message, bool placement) {
            core.note({placement ? Failure::Kind::placement : Failure::Kind::other, message});
          },
          WithoutGil())
      .def("save", &Core::save, WithoutGil())
      .def("load", &Core::load, WithoutGil())
      .def("export_weights", &Core::export_weights, WithoutGil())
      .def("memory", &Core::memory)
      .def("start_profile", &Core::start_profile, WithoutGil())
      .def("finish_profile", &Core::finish_profile, WithoutGil())
      .def("abandon_profile", &Core::abandon_profile)
      .def("wait_for_parameters", &Core::wait_for_parameters, WithoutGil())
      .def("drain", &Core::drain, WithoutGil())
      .def("ignore", &Core::ignore)
      .def("set_last", &Core::set_last)
      .def_property(
          "max_grad_norm", [](const Core& core) { return core.options().max_grad_norm; },
          &Core::set_max_grad_norm);

  m.def(
      "linear",
      [](const at::Tensor& input, const at::Tensor& weight, const std::optional<at::Tensor>& bias) {
        return linear(input, weight, bias.value_or(at::Tensor()));
      },
      WithoutGil());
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

}  // namespace
}  // namespace shardline::python

PYBIND11_MODULE(_core, m) {
  shardline::python::bind_errors(m);
  shardline::python::bind_world(m);
  shardline::python::bind_reports(m);
  shardline::python::bind_engine(m);
}
