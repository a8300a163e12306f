#include "engine/host/link.h"
#include "engine/util/environment.h"
#include "engine/util/text.h"
#include "engine/world/join.h"
#include "engine/world/preemption.h"
#include "python/bindings.h"

namespace shardline::python {
namespace {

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

Watchdog& watchdog(const World& world) { return world.job()->team.watchdog(); }

}  // namespace

void bind_world(py::module_& m) {
  py::class_<World>(m, "World")
      .def_property_readonly("rank", &World::rank)
      .def_property_readonly("size", &World::size)
      .def_property_readonly("local_rank", &World::local_rank)
      .def_property_readonly("device", &World::device)
      .def_property_readonly("store", [](const World& world) { return world.job()->network.store; })
      .def_property_readonly("shares_devices",
                             [](const World& world) { return world.job()->network.shares_devices; })
      .def_property_readonly("advice", [](const World& world) { return world.job()->network.advice; })
      .def_property_readonly("failed", [](const World& world) { return watchdog(world).failed(); })
      .def_property_readonly("overdue", [](const World& world) { return watchdog(world).overdue(); })
      .def_property_readonly("interface",
                             [](const World& world) { return interface_of(world.job()->network.address); })
      .def("preempted", [](const World& world) { return preempted(*world.job()); })
      .def(
          "launching_init",
          [](const World& world) { watchdog(world).launching("init()", watchdog(world).timeout()); },
          WithoutGil())
      .def(
          "poll", [](const World& world) { watchdog(world).poll(); }, WithoutGil())
      .def(
          "blame", [](const World& world, const std::string& symptom) { watchdog(world).blame(symptom); },
          WithoutGil())
      .def(
          "note_location",
          [](const World& world, const std::string& line) { watchdog(world).note_location(line); },
          WithoutGil())
      .def(
          "note_exiting", [](const World& world) { watchdog(world).note_exiting(); }, WithoutGil())
      .def("barrier", &World::barrier, WithoutGil())
      .def("any", &World::any, WithoutGil())
      .def(
          "broadcast",
          [](const World& world, const std::string& call, double timeout, const std::string& value) {
            return world.job()->team.broadcast({call, timeout}, value);
          },
          WithoutGil())
      .def(
          "run_once",
          [](const World& world, const std::function<void()>& work, bool per_node, double timeout) {
            world.run_once(work, {per_node, timeout});
          },
          WithoutGil())
      .def("fail", &World::fail, WithoutGil());
  m.def("ignore_preemption", &ignore_preemption);
  m.def("join", [](const std::string& devices, bool share, double timeout,
                   const std::optional<std::tuple<Store, int, int>>& group) {
    return join_from_python({devices, share, timeout}, group);
  });
}

}  // namespace shardline::python
