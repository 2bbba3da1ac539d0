// The module corehooks.ops._cpu, with the real CUDA kernel and launch code, as host C++, in the
// place of the CPU's. Some ops of its own try the launch code on sizes alone.
#define aoti_torch_create_device_guard stand_in_create_device_guard
#define aoti_torch_delete_device_guard stand_in_delete_device_guard
#define aoti_torch_get_current_cuda_stream stand_in_get_current_cuda_stream

#include <torch/csrc/stable/library.h>

#include "cpu/launch.h"
#include "cuda/launch.cu"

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

template <class... K>
int columns(int kernel, List<K...>) {
  return std::vector<int>{K::Columns::kSize...}[kernel];
}

void launch_and_free_rows(Job job) {
  // Another stream each time, which launch code that kept one would miss.
  static uintptr_t streams = 0;
  stand_in::current_stream = reinterpret_cast<cudaStream_t>(++streams * 8);
  stand_in::queue.clear();
  stand_in::blocks = 0;
  const std::vector<int64_t> sizes(job.rows.sizes, job.rows.sizes + job.rows.count);
  const std::vector<void*> cells(job.rows.cells,
                                 job.rows.cells + job.rows.count * columns(job.kernel, Kernels{}));
  job.rows = {job.rows.count, sizes.data(), cells.data()};
  job.device = kDevice;
  cuda::launcher()->launch(job);
  EXPECT(stand_in::guarded_device == -1);
}

void launch_and_run(const Job& job) {
  launch_and_free_rows(job);
  for (const auto& kernel : stand_in::queue) kernel();
}

// Launches the first kernel, an fp32 update, without running it. Returns launches and blocks.
std::vector<int64_t> count(std::vector<int64_t> sizes, bool fail) {
  stand_in::next_status = fail ? cudaErrorNoKernelImageForDevice : cudaSuccess;
  EXPECT(stand_in::last_error == cudaSuccess);
  const std::vector<void*> cells(2 * sizes.size());
  const Rows rows{static_cast<int64_t>(sizes.size()), sizes.data(), cells.data()};
  const Averages<1> scalars{{0.5}};
  try {
    launch_and_free_rows({0, rows, 0, {}, &scalars, {}, {}});
  } catch (...) {
    stand_in::next_status = cudaSuccess;
    throw;
  }
  return {static_cast<int64_t>(stand_in::queue.size()), stand_in::blocks};
}

// The row, begin and end of one chunk, with the index types of CUDA and of the CPU.
std::vector<int64_t> span(std::vector<int64_t> sizes, int64_t chunk) {
  using Split = cuda::Shape<Average<1, float>>::Split;
  std::vector<int64_t> wide{0};
  for (const int64_t size : sizes) wide.push_back(wide.back() + Split::in(size));
  const std::vector<int32_t> narrow(wide.begin(), wide.end());
  const Span cpu = Split::locate<int64_t>(wide.data(), sizes.data(), sizes.size(), chunk);
  const Span gpu = Split::locate<int32_t>(narrow.data(), sizes.data(), sizes.size(), chunk);
  EXPECT(cpu.row == gpu.row && cpu.begin == gpu.begin && cpu.end == gpu.end);
  return {gpu.row, gpu.begin, gpu.end};
}

}  // namespace

const Launcher* corehooks::cpu::avx2_launcher() { return nullptr; }
const Launcher* corehooks::cpu::avx512_launcher() { return nullptr; }
const Launcher* corehooks::cpu::portable_launcher() {
  static const Launcher emulated{launch_and_run, cuda::launcher()->count_partials};
  return &emulated;
}

STABLE_TORCH_LIBRARY(corehooks_emulated, m) {
  m.def("count(int[] sizes, bool fail) -> int[]");
  m.def("span(int[] sizes, int chunk) -> int[]");
}

STABLE_TORCH_LIBRARY_IMPL(corehooks_emulated, CompositeExplicitAutograd, m) {
  m.impl("count", TORCH_BOX(&count));
  m.impl("span", TORCH_BOX(&span));
}
