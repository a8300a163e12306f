#include "engine/util/text.h"
#include "python/bindings.h"
#include "shardline/memory.h"
#include "shardline/profile.h"
#include "shardline/step_result.h"

namespace shardline::python {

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
      .def_readonly("host", &Memory::host)
      .def("__add__",
           [](const Memory& a, const Memory& b) {
             return Memory{a.parameters + b.parameters, a.gradients + b.gradients, a.optimizer + b.optimizer,
                           a.scratch + b.scratch,       a.total + b.total,         a.host + b.host};
           })
      .def("__repr__", [](const Memory& b) {
        return text("Memory(parameters={}, gradients={}, optimizer={}, scratch={}, total={}, host={})",
                    b.parameters, b.gradients, b.optimizer, b.scratch, b.total, b.host);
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
      .def_readonly("copy_ms", &Summary::copy_ms)
      .def_readonly("copy_overlap", &Summary::copy_overlap)
      .def_readonly("uploaded_bytes", &Summary::uploaded_bytes)
      .def_readonly("downloaded_bytes", &Summary::downloaded_bytes)
      .def("table", &Summary::table)
      .def("__repr__", &Summary::table);
  py::class_<Profile>(m, "Profile")
      .def("summary", &Profile::summary, WithoutGil())
      .def("write_trace", &Profile::write_trace, WithoutGil())
      .def("write_html", &Profile::write_html, WithoutGil());
  m.def("estimate",
        [](std::int64_t count, int ranks, int stage, const std::string& precision, std::int64_t bucket_bytes,
           double trainable, const std::string& offload, std::int64_t cache_bytes, int ranks_per_host,
           bool on_cpu, const std::string& quantize, int state_bits, int gradient_bits) {
          return estimate(count, {ranks, stage, parse_precision(precision), bucket_bytes, trainable,
                                  parse_offload(offload), cache_bytes, ranks_per_host, on_cpu,
                                  parse_quantize(quantize), state_bits, gradient_bits});
        });
}

}  // namespace shardline::python
