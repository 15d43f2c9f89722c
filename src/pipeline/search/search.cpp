#include "pipeline/plan.h"

namespace tilewright::pipeline {

Schedule search(int64_t ranks, int64_t microbatches, const Costs&, const SearchOptions& options) {
  return build("interleaved", ranks, microbatches, options.chunks);
}

}  // namespace tilewright::pipeline
