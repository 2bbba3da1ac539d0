#include <torch/csrc/stable/accelerator.h>
#include <torch/headeronly/util/Exception.h>

#include <algorithm>
#include <limits>

#include "../ops/all.h"
#include "kernel.h"
#include "launch.h"

namespace corehooks::cuda {
namespace {

template <class K>
int64_t count_partials(const Job& job) {
  int64_t chunks = 0;
  for (int64_t row = 0; kSums<K> && row < job.rows.count; ++row) {
    chunks += Shape<K>::Split::in(job.rows.sizes[row]);
  }
  return chunks * kThreads;
}

template <class K>
void launch(const Job& job) {
  static_assert(sizeof(Table<K>) <= 4096);
  const torch::stable::accelerator::DeviceGuard guard(job.device);
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(job.device, &stream));
  Table<K> table{};
  table.skip = job.skip;
  table.partials = job.partials;
  table.scalars = *static_cast<const typename K::Scalars*>(job.scalars);
  for (int64_t row = 0; row < job.rows.count;) {
    int64_t chunks = 0;
    for (table.count = 0; row < job.rows.count && table.count < Table<K>::kCapacity; ++row) {
      table.rows[table.count] = CellsOf<K>::of(job.rows, row);
      std::copy_n(job.row_scalars + row * kRowScalarCount<K>, kRowScalarCount<K>,
                  table.row_scalars + table.count * kRowScalarCount<K>);
      table.sizes[table.count] = job.rows.sizes[row];
      table.first_chunks[table.count++] = static_cast<int32_t>(chunks);
      chunks += Shape<K>::Split::in(job.rows.sizes[row]);
    }
    if (chunks == 0) continue;
    // 2^42 elements, far more than any device holds.
    STD_TORCH_CHECK(chunks <= std::numeric_limits<int32_t>::max(), "corehooks: grid too large");
    void* arguments[] = {&table};
    const cudaError_t status =
        cudaLaunchKernel(run<K>, dim3(static_cast<unsigned>(chunks)), dim3(kThreads), arguments, 0,
                         static_cast<cudaStream_t>(stream));
    if (status != cudaSuccess) {
      cudaGetLastError();  // Or torch's next launch would report this error as its own.
      STD_TORCH_CHECK(false, "corehooks: kernel launch failed: ", cudaGetErrorString(status));
    }
    if (kSums<K>) table.partials += chunks * kThreads;
  }
}

template <class... K>
const Launcher& launcher_of(int kernel, List<K...>) {
  static const Launcher all[] = {{launch<K>, count_partials<K>}...};
  return all[kernel];
}

}  // namespace

const Launcher* launcher() {
  static const Launcher any{
      [](const Job& job) { launcher_of(job.kernel, Kernels{}).launch(job); },
      [](const Job& job) { return launcher_of(job.kernel, Kernels{}).count_partials(job); }};
  return &any;
}

}  // namespace corehooks::cuda
