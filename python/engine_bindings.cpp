#include "engine/cli/flags.h"
#include "engine/core.h"
#include "engine/model/packable.h"
#include "engine/optim/loan.h"
#include "engine/plan/stage.h"
#include "engine/weights/gathered_weight.h"
#include "python/bindings.h"
#include "python/sources.h"
#include "shardline/linear.h"
#include "shardline/world.h"

namespace shardline::python {
namespace {

/// A forked child, such as a loader's worker, has none of the engine's threads, and must not wait for them.
bool inherited(const Core& core) { return core.job().team.watchdog().inherited(); }

struct DrainAndDelete {
  void operator()(Core* core) const {
    if (inherited(*core)) return;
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

/// The one place that names the options for Python.
void bind_options(py::module_& m) {
  py::class_<Options>(m, "Options")
      .def(py::init())
      .def_readwrite("stage", &Options::stage)
      .def_property(
          "precision", [](const Options& o) { return name_of(o.precision); },
          [](Options& o, std::string_view name) { o.precision = parse_precision(name); })
      .def_readwrite("max_grad_norm", &Options::max_grad_norm)
      .def_readwrite("bucket_bytes", &Options::bucket_bytes)
      .def_property(
          "overlap", [](const Options& o) { return name_of(o.overlap); },
          [](Options& o, std::string_view name) { o.overlap = parse_overlap(name); })
      .def_readwrite("timeout", &Options::timeout)
      .def_readwrite("ignore", &Options::ignore)
      .def_readwrite("rank_local", &Options::rank_local)
      .def_readwrite("audit_steps", &Options::audit_steps)
      .def_readwrite("state_bits", &Options::state_bits)
      .def_readwrite("gradient_bits", &Options::gradient_bits)
      .def_readwrite("uneven", &Options::uneven)
      .def_readwrite("reduce_in_fp32", &Options::reduce_in_fp32)
      .def_property(
          "offload", [](const Options& o) { return name_of(o.offload); },
          [](Options& o, std::string_view name) { o.offload = parse_offload(name); })
      .def_readwrite("cache_bytes", &Options::cache_bytes)
      .def_readwrite("weights", &Options::weights)
      .def_readwrite("more_weights", &Options::more_weights)
      .def_property(
          "quantize", [](const Options& o) { return name_of(o.quantize); },
          [](Options& o, std::string_view name) { o.quantize = parse_quantize(name); })
      .def_readwrite("unquantized", &Options::unquantized)
      .def_readwrite("init", &Options::init)
      .def_property_readonly("shards_weights",
                             [](const Options& o) { return sharding_of(o.stage).parameters; });
  m.def("is_under", &is_ignored);
  m.def("names_matching", &names_matching);
  m.def("parse_bytes", &parse_bytes);
}

void bind_optimizer_types(py::module_& m) {
  using kernels::Algorithm;
  using kernels::Hyper;
  m.def("lend", [](const std::vector<std::pair<at::Tensor, at::Tensor>>& values, const py::function& work) {
    std::deque<Loan> loans;
    for (const auto& [parameter, lent] : values) loans.emplace_back(parameter, lent, at::Tensor());
    work();
  });
  py::enum_<Algorithm>(m, "Algorithm")
      .value("sgd", Algorithm::sgd)
      .value("adam", Algorithm::adam)
      .value("adamw", Algorithm::adamw);
  py::class_<Hyper>(m, "Hyper")
      .def(py::init())
      .def_readwrite("algorithm", &Hyper::algorithm)
      .def_readwrite("lr", &Hyper::lr)
      .def_readwrite("weight_decay", &Hyper::weight_decay)
      .def_readwrite("beta1", &Hyper::beta1)
      .def_readwrite("beta2", &Hyper::beta2)
      .def_readwrite("eps", &Hyper::eps)
      .def_readwrite("momentum", &Hyper::momentum)
      .def_readwrite("dampening", &Hyper::dampening)
      .def_readwrite("nesterov", &Hyper::nesterov)
      .def_readwrite("maximize", &Hyper::maximize);
}

Core* make_core(const py::object& model, const std::vector<py::object>& optimizers, const World& world,
                const Options& options) {
  std::unique_ptr<ModelSource> source = model_source(model);
  OptimizerSources sources;
  for (const py::object& optimizer : optimizers) sources.push_back(optimizer_source(optimizer));
  std::unique_ptr<Core, DrainAndDelete> core;
  {
    const PythonWarnings warnings;
    const py::gil_scoped_release released;
    core.reset(new Core(std::move(source), std::move(sources), world.job(), options));
  }
  return core.release();
}

}  // namespace

void bind_engine(py::module_& m) {
  m.attr("SEES_POINTERS") = internals::sees_pointers();
  m.def(
      "before_reading",
      [](const at::Storage& storage) {
        if (Watcher* watcher = watcher_in(*storage.unsafeGetStorageImpl())) watcher->before_raw_read();
      },
      WithoutGil());
  m.def("set_saving", &PendingGathers::set_saving, WithoutGil());
  m.def("wait_for_gathers", &PendingGathers::wait_everywhere, WithoutGil());
  m.def(
      "expect_unseen_code", [] { PendingGathers::tell_all([](auto& each) { each.expect_unseen_code(); }); },
      WithoutGil());
  m.def(
      "before_const_pointer",
      [](const at::Tensor& tensor) {
        if (auto* weight = dynamic_cast<GatheredWeight*>(watcher_of(tensor))) weight->before_pointer();
      },
      WithoutGil());
  m.def("weight_identity", [](const at::Storage& storage) {
    const Watcher* watcher = watcher_in(*storage.unsafeGetStorageImpl());
    // Under autocast a packed weight has twins, with the same bytes.
    if (const auto* packed = dynamic_cast<const PackedWeight*>(watcher))
      return reinterpret_cast<std::uintptr_t>(packed->form().bytes.unsafeGetTensorImpl());
    return reinterpret_cast<std::uintptr_t>(watcher ? storage.unsafeGetStorageImpl() : nullptr);
  });
  m.def("expect_compiled_code", &PackedWeight::expect_compiled_code, WithoutGil());
  m.def("is_trained", [](const at::Tensor& tensor) { return owner_of(tensor).has_value(); });
  bind_options(m);
  bind_optimizer_types(m);
  py::class_<ForwardScope>(m, "ForwardScope").def("close", [](ForwardScope& forward) {
    forward.scope.reset();
  });
  py::class_<Core, std::unique_ptr<Core, DrainAndDelete>>(m, "Engine")
      .def(py::init(&make_core))
      .def(
          "begin_forward",
          [](Core& core) {
            auto forward = std::make_unique<ForwardScope>();
            forward->scope.emplace(core);
            return forward;
          },
          WithoutGil())
      .def("place", &Core::place, EngineCall())
      .def(
          "backward",
          [](Core& core, const at::Tensor& loss, bool last, std::optional<double> weight,
             const std::function<void(std::optional<at::Tensor>)>& differentiate) {
            core.backward(loss, {last, weight}, [&](const at::Tensor& seed) {
              differentiate(seed.defined() ? std::optional(seed) : std::nullopt);
            });
          },
          EngineCall())
      .def(
          "step",
          [](Core& core, std::optional<int> optimizer, bool expects_overflow) {
            return core.step({optimizer, expects_overflow});
          },
          EngineCall())
      .def(
          "note",
          [](const Core& core, const std::string& message, bool placement) {
            core.note({placement ? Failure::Kind::placement : Failure::Kind::other, message});
          },
          WithoutGil())
      .def(
          "whole_state",
          [](Core& core, int optimizer) {
            std::vector<StateRow> rows;
            for (const ParameterState& state : core.whole_state(optimizer, "optimizer.state_dict()"))
              rows.push_back(row_of(state));
            return rows;
          },
          EngineCall())
      .def(
          "master_weights",
          [](Core& core) {
            std::vector<std::pair<std::string, at::Tensor>> weights;
            for (const NamedTensor& entry : core.master_weights())
              weights.emplace_back(entry.name, entry.tensor);
            return weights;
          },
          EngineCall())
      .def("rule", [](const Core& core, int optimizer) { return name_of(core.rule(optimizer)); })
      .def("memory", &Core::memory)
      .def("quantized", &Core::quantized, EngineCall())
      .def("start_profile", &Core::start_profile, WithoutGil())
      .def("finish_profile", &Core::finish_profile, WithoutGil())
      .def("abandon_profile", &Core::abandon_profile)
      .def("wait_for_parameters", &Core::wait_for_parameters, WithoutGil())
      .def(
          "drain",
          [](Core& core) {
            if (!inherited(core)) core.drain();
          },
          WithoutGil())
      .def("ignore", &Core::ignore)
      .def_property("last", &Core::last, &Core::set_last)
      .def_property(
          "max_grad_norm", [](const Core& core) { return core.options().max_grad_norm; },
          &Core::set_max_grad_norm);

  m.def(
      "linear",
      [](const at::Tensor& input, const at::Tensor& weight, const std::optional<at::Tensor>& bias) {
        return linear(input, weight, bias.value_or(at::Tensor()));
      },
      WithoutGil());
}

}  // namespace shardline::python
