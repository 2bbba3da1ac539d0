// Checks the arguments of torch.ops.corehooks.sweep and turns them into a Job.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <vector>

#include "job.h"

// The table holds bare addresses, because unpacking lists of tensors on every call takes longer
// than updating a small model. corehooks/ops/_plan.py checks them against the live tensors before
// each call. `anchor` is an empty tensor on their device, for the dispatcher.
#define COREHOOKS_SWEEP_SCHEMA                                                               \
  "sweep(Tensor anchor, Tensor table, int source, int copy, float[] weights, bool refresh, " \
  "bool portable) -> ()"

namespace corehooks {

inline Job parse_job(const torch::stable::Tensor& table, int64_t source, int64_t copy,
                     const std::vector<double>& weights, bool refresh) {
  Job job{};
  job.source = static_cast<Dtype>(source);
  job.copy = static_cast<Dtype>(copy);
  job.refresh = refresh;
  job.averages = refresh ? 1 : static_cast<int>(weights.size());
  const bool copies = job.copy != Dtype::None;
  STD_TORCH_CHECK(weights.size() <= kMaxAverages, "corehooks: too many averages for one sweep");
  STD_TORCH_CHECK(!(refresh && copies), "corehooks: a refresh makes no copy");
  STD_TORCH_CHECK(table.is_cpu() && table.is_contiguous() && table.dim() == 2 &&
                      table.scalar_type() == torch::headeronly::ScalarType::Long &&
                      table.size(1) == 2 + copies + job.averages,
                  "corehooks: the table must be an int64 CPU matrix of lengths and addresses");
  job.table = static_cast<const int64_t*>(table.const_data_ptr());
  job.rows = table.size(0);
  for (size_t k = 0; k < weights.size(); ++k) job.weights.of[k] = static_cast<float>(weights[k]);
  return job;
}

}  // namespace corehooks
