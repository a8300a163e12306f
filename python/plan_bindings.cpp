#include "engine/model/inventory.h"
#include "engine/plan/fit.h"
#include "engine/util/text.h"
#include "python/bindings.h"
#include "python/sources.h"

namespace shardline::python {
namespace {

using Casts = std::vector<std::pair<at::Tensor, c10::ScalarType>>;

std::pair<ModelTensors, Casts> survey(const py::object& adapter, Options options) {
  validate(options);
  options.quantize = Quantize::nf4;  // to learn what it would pack
  const Inventory inventory = Inventory::without_optimizers(*model_source(adapter), options);
  Casts casts;
  for (const Item& item : inventory.unmanaged) casts.emplace_back(item.tensor, item.dtype);
  return {inventory.tensors(false), casts};
}

FitQuestion make_question(const Options& options, int ranks, int ranks_per_host, const std::string& rule,
                          double moments, double temporaries) {
  const FitQuestion question{
      {}, estimate_options(options, ranks, ranks_per_host), {parse_rule(rule), moments, temporaries}};
  estimate(0, question.present);  // refuses what is past its limits
  return question;
}

}  // namespace

void bind_planning(py::module_& m) {
  const py::class_<ModelTensors> tensors(m, "ModelTensors");
  m.def("survey", &survey);
  m.def("bytes_text", &bytes_text);
  m.def("table_text", &table_text);
  py::class_<Breakdown>(m, "Breakdown")
      .def_readonly("weights", &Breakdown::weights)
      .def_readonly("gradients", &Breakdown::gradients)
      .def_readonly("state", &Breakdown::state)
      .def_readonly("scratch", &Breakdown::scratch)
      .def_readonly("activations", &Breakdown::activations)
      .def_readonly("allowance", &Breakdown::allowance)
      .def_readonly("host", &Breakdown::host)
      .def_property_readonly("peak", &Breakdown::peak)
      .def_property_readonly("needed", &Breakdown::needed)
      .def("text", &Breakdown::text);
  py::class_<Candidate>(m, "Candidate")
      .def_readonly("pass_index", &Candidate::pass)
      .def_readonly("bytes", &Candidate::bytes)
      .def_readonly("rounds", &Candidate::rounds)
      .def_property_readonly("arguments",
                             [](const Candidate& each) { return FitQuestion::arguments(each.options); });
  py::class_<FitQuestion>(m, "FitQuestion")
      .def(py::init(&make_question))
      .def_readwrite("memory", &FitQuestion::memory)
      .def_readwrite("host_memory", &FitQuestion::host_memory)
      .def_readwrite("allowance", &FitQuestion::allowance)
      .def_readwrite("keeps_stage", &FitQuestion::keeps_stage)
      .def_readwrite("keeps_offload", &FitQuestion::keeps_offload)
      .def("add_pass",
           [](FitQuestion& question, std::vector<ModelTensors> models, const std::string& precision,
              std::int64_t activations, double flops, std::string checkpointing) {
             question.passes.push_back({std::move(models), parse_precision(precision), activations, flops,
                                        std::move(checkpointing)});
           })
      .def("present", [](const FitQuestion& question) { return question.weigh(question.present, 0); })
      .def("with_activations",
           [](FitQuestion question, const Candidate& candidate, std::int64_t activations) {
             question.passes.at(candidate.pass).activations = activations;
             return question.weigh(candidate.options, candidate.pass);
           })
      .def("fits", &FitQuestion::fits)
      .def("candidates", &FitQuestion::candidates)
      .def("best", &FitQuestion::best)
      .def("bars", &FitQuestion::bars)
      .def("changes", &FitQuestion::changes);
}

}  // namespace shardline::python
