#include "engine/backend/backends.h"

namespace shardline {

std::shared_ptr<Backend> cuda_backend(const Team& /*job*/) { return nullptr; }

}  // namespace shardline
