#pragma once

#include "engine/model/optimizer_source.h"
#include "engine/model/sources.h"

namespace torch::nn {
class Module;
}
namespace torch::optim {
class Optimizer;
}

namespace shardline {

Registry registry_of(const torch::nn::Module& model);
std::unique_ptr<ModelSource> model_source(std::shared_ptr<torch::nn::Module> model);

/// `optimizer` must outlive the result. `type` is its class before the engine took it over.
std::unique_ptr<OptimizerSource> optimizer_source(torch::optim::Optimizer& optimizer,
                                                  const std::type_info& type, std::optional<Rule> rule = {});

/// An optimizer of `type` with the groups of `optimizer`, and no state.
std::unique_ptr<torch::optim::Optimizer> stock_twin(const torch::optim::Optimizer& optimizer,
                                                    const std::type_info& type);

}  // namespace shardline
