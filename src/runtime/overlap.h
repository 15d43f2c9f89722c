#pragma once

#include <algorithm>
#include <array>
#include <cstdlib>

namespace tilewright::runtime {

#include "backends/cpu/prelude/overlap.h"

}  // namespace tilewright::runtime
