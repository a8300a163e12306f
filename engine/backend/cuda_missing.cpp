#include "engine/backend/backends.h"

namespace shardline {

std::shared_ptr<Backend> cuda_backend() { return nullptr; }

}  // namespace shardline
