// Registers the CUDA kernel for the op that the CPU library defines.
#include <torch/csrc/stable/library.h>

#include "../arguments.h"
#include "sweep.h"

namespace corehooks::cuda {
namespace {

using torch::stable::Tensor;

void sweep(Tensor anchor, Tensor table, int64_t source, int64_t copy, std::vector<double> weights,
           bool refresh, bool /*portable*/) {
  launch(parse_job(table, source, copy, weights, refresh), anchor.get_device_index());
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(corehooks, CUDA, m) { m.impl("sweep", TORCH_BOX(&sweep)); }

}  // namespace corehooks::cuda
