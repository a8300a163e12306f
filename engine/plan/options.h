#pragma once

#include "kernels/arguments.h"
#include "shardline/options.h"

namespace shardline {

using kernels::DType;

/// Each throws std::invalid_argument, naming the option.
void validate(const Options& options);
void validate_max_grad_norm(std::optional<double> norm);
void validate_timeout(double seconds);

/// One line for each option that ranks must agree on.
std::vector<std::string> describe(const Options& options);

DType dtype_of(Precision precision);

}  // namespace shardline
