#pragma once

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>
#include <tuple>

#include "tilewright/dtype.h"

namespace tilewright::runtime {

#include "backends/cpu/prelude/overlap.h"
#include "backends/cpu/prelude/overlap_search.h"

}  // namespace tilewright::runtime
