// Every kernel. Each launcher, and the reader of rows, builds its table from this list.
#pragma once

#include "adamw.h"
#include "average.h"
#include "copy.h"
#include "count.h"
#include "refresh.h"
#include "squares.h"

namespace corehooks {
namespace {

using Kernels = Join<AverageKernels, CopyKernels, RefreshKernels, SquaresKernels, CountKernels,
                     AdamWKernels, StochasticAdamWKernels>;

}  // namespace
}  // namespace corehooks
