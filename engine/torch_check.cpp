#include "engine/torch_check.h"

#include <ATen/ops/ones.h>
#include <torch/version.h>

#include "engine/dispatch/write_watch.h"
#include "engine/util/failure.h"
#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {
namespace {

constexpr std::array<std::string_view, 2> kTestedTorch{"2.11", "2.16"};

std::string torch_release() { return text("{}.{}", TORCH_VERSION_MAJOR, TORCH_VERSION_MINOR); }

bool operators_reach_the_hook() {
  struct Counter final : Watcher {
    [[nodiscard]] bool sees_views() const override { return false; }
    std::shared_ptr<void> before_use(const Use& use) override {
      uses += use.writes ? 'w' : 'r';
      return nullptr;
    }
    std::string uses;
  };
  const auto counter = std::make_shared<Counter>();
  const at::Tensor tensor =
      tensor_over(watched_storage(View::of(at::ones({2})), counter), c10::kFloat, {2}, {1});
  set_watched(tensor, true);
  tensor.detach().narrow(0, 0, 1).zero_();
  return tensor.sum().item<float>() == 1 && counter->uses == "wr";
}

bool writes_show() {
  const at::Tensor tensor = at::ones({2});
  const auto sign_of = [&](const auto& work) {
    WriteWatch watch;
    watch.start(tensor);
    work();
    return watch.sign(tensor);
  };
  return sign_of([&] { tensor.sum(); }) == WriteWatch::Sign::none &&
         sign_of([&] { tensor.zero_(); }) == WriteWatch::Sign::write &&
         (sign_of([&] { tensor.variable_data().zero_(); }) != WriteWatch::Sign::none ||
          !internals::sees_pointers());
}

bool pointers_can_be_refused() {
  const at::Tensor tensor = at::ones({2});
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  internals::refuse_pointers(storage, "refused");
  try {
    std::ignore = tensor.const_data_ptr();
    return false;
  } catch (const c10::Error&) {
    internals::refuse_pointers(storage, nullptr);
    return tensor.sum().item<float>() == 2;
  }
}

bool leaves_can_be_hooked() {
  struct Hooks final : internals::AccumulatorHooks {
    explicit Hooks(const at::Tensor& leaf) : AccumulatorHooks(leaf, true) {}
    void before() override {
      if (internals::leaves_of_current_graph().size() == 1 && internals::graph_accumulates())
        seen += "before";
      internals::after_current_graph(
          [this] { seen += internals::after_enclosing_node([] {}) ? "" : " end"; });
    }
    void after() override { seen += " after"; }
    std::string seen;
  };
  const at::Tensor leaf = at::ones({2});
  const auto hooks = std::make_unique<Hooks>(leaf);
  leaf.set_requires_grad(true).sum().backward();
  return hooks->seen == "before after end" && !hooks->observed() && internals::current_graph() < 0 &&
         Hooks::owner_of(leaf) == hooks.get();
}

}  // namespace

void check_torch() {
  const c10::InferenceMode ordinary(false);  // which also turns gradients on
  for (const auto& [holds, assumption] :
       {std::pair(&operators_reach_the_hook, "operators on a tensor and its views reach the dispatcher hook"),
        std::pair(&writes_show, "writes to a tensor show, and reads do not"),
        std::pair(&pointers_can_be_refused, "a storage can refuse pointers for a while"),
        std::pair(&leaves_can_be_hooked,
                  "autograd runs hooks around a leaf's gradient and after its graph")}) {
    std::string cause;
    try {
      if (holds()) continue;
    } catch (const std::exception&) {
      cause = text(" ({})", Failure::current().message);
    }
    throw Error(
        text("shardline assumes that {}, and with torch {} that fails{}.\nUse torch {} or {}, or a newer "
             "shardline.",
             assumption, torch_release(), cause, kTestedTorch.front(), kTestedTorch.back()));
  }
}

void check_untested_torch() {
  static std::atomic<bool> trusted = std::ranges::count(kTestedTorch, torch_release()) > 0;
  if (!trusted) check_torch();
  trusted = true;
}

}  // namespace shardline
