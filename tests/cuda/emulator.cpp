// The real CUDA kernel and launch code as host C++, behind ops that the tests can call.
#define aoti_torch_create_device_guard stand_in_create_device_guard
#define aoti_torch_delete_device_guard stand_in_delete_device_guard
#define aoti_torch_get_current_cuda_stream stand_in_get_current_cuda_stream

#include <torch/csrc/stable/library.h>

#include "arguments.h"
#include "cuda/sweep.cu"

namespace {
constexpr int32_t kDevice = 3;
}

AOTITorchError stand_in_create_device_guard(int32_t device, DeviceGuardHandle* guard) {
  stand_in::guarded_device = device;
  *guard = reinterpret_cast<DeviceGuardHandle>(&stand_in::guarded_device);
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError stand_in_delete_device_guard(DeviceGuardHandle) {
  stand_in::guarded_device = -1;
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError stand_in_get_current_cuda_stream(int32_t device, void** stream) {
  EXPECT(device == kDevice && stand_in::guarded_device == kDevice);
  *stream = stand_in::current_stream;
  return AOTI_TORCH_SUCCESS;
}

namespace {

using namespace corehooks;
using torch::stable::Tensor;

void launch_and_free_table(Job job, int64_t cells) {
  // Another stream each time, which launch code that kept one would miss.
  static uintptr_t streams = 0;
  stand_in::current_stream = reinterpret_cast<cudaStream_t>(++streams * 8);
  stand_in::queue.clear();
  stand_in::blocks = 0;
  const std::vector<int64_t> table(job.table, job.table + cells);
  job.table = table.data();
  cuda::launch(job, kDevice);
  EXPECT(stand_in::guarded_device == -1);
}

void sweep(Tensor table, int64_t source, int64_t copy, std::vector<double> weights, bool refresh) {
  launch_and_free_table(parse_job(table, source, copy, weights, refresh), table.numel());
  for (const auto& kernel : stand_in::queue) kernel();
}

// Launches an fp32 update without running it. Returns the launches and the blocks.
std::vector<int64_t> count(Tensor table, bool fail) {
  stand_in::next_status = fail ? cudaErrorNoKernelImageForDevice : cudaSuccess;
  EXPECT(stand_in::last_error == cudaSuccess);
  try {
    launch_and_free_table(parse_job(table, 1, 0, {0.5}, false), table.numel());
  } catch (...) {
    stand_in::next_status = cudaSuccess;
    throw;
  }
  return {static_cast<int64_t>(stand_in::queue.size()), stand_in::blocks};
}

// The row, begin and end of one chunk, with the index types of CUDA and of the CPU.
std::vector<int64_t> span(std::vector<int64_t> sizes, int64_t chunk) {
  std::vector<int64_t> wide{0};
  for (const int64_t size : sizes) wide.push_back(wide.back() + chunks_in(size));
  const std::vector<int32_t> narrow(wide.begin(), wide.end());
  const Span cpu = locate<int64_t>(wide.data(), sizes.data(), sizes.size(), chunk);
  const Span gpu = locate<int32_t>(narrow.data(), sizes.data(), sizes.size(), chunk);
  EXPECT(cpu.row == gpu.row && cpu.begin == gpu.begin && cpu.end == gpu.end);
  return {gpu.row, gpu.begin, gpu.end};
}

}  // namespace

STABLE_TORCH_LIBRARY(corehooks_emulated, m) {
  m.def("sweep(Tensor table, int source, int copy, float[] weights, bool refresh) -> ()");
  m.def("count(Tensor table, bool fail) -> int[]");
  m.def("span(int[] sizes, int chunk) -> int[]");
}

STABLE_TORCH_LIBRARY_IMPL(corehooks_emulated, CompositeExplicitAutograd, m) {
  m.impl("sweep", TORCH_BOX(&sweep));
  m.impl("count", TORCH_BOX(&count));
  m.impl("span", TORCH_BOX(&span));
}
