#pragma once

// All of the public interface.

#include "tilewright/argument.h"
#include "tilewright/attn_res.h"
#include "tilewright/check.h"
#include "tilewright/control.h"
#include "tilewright/cross_entropy.h"
#include "tilewright/dtype.h"
#include "tilewright/error.h"
#include "tilewright/kernel.h"
#include "tilewright/memory.h"
#include "tilewright/offload.h"
#include "tilewright/operations.h"
#include "tilewright/ops.h"
#include "tilewright/pipeline.h"
#include "tilewright/staging.h"
#include "tilewright/tile.h"
#include "tilewright/transducer.h"
#include "tilewright/tune.h"
