// The calls of CUDA's runtime that csrc/cuda/launch.cu makes. A launch runs the translated PTX.
//
// The library is linked without CUDA's own, so any further call keeps it from loading.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <vector>

#include "ptx_helpers.h"
#include "simulator.h"

namespace {

struct Kernel {
  int (*run)(Launch*, uint32_t block, uint32_t thread);
  size_t parameter_bytes;
};

struct Dimensions {
  unsigned x, y, z;
};

constexpr int kInvalidConfiguration = 9;
thread_local int last_error = 0;
thread_local std::string last_message;

// By the address of a kernel's stub on the host.
std::map<const void*, std::string>& names() {
  static std::map<const void*, std::string> registered;
  return registered;
}

Kernel kernel_for(const void* stub) {
  Dl_info ours;
  dladdr(reinterpret_cast<void*>(kernel_for), &ours);
  void* library = dlopen(ours.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  const std::string& name = names().at(stub);
  return {reinterpret_cast<decltype(Kernel::run)>(dlsym(library, name.c_str())),
          *static_cast<size_t*>(dlsym(library, (name + "_parameter_bytes").c_str()))};
}

int fail(int error, std::string message) {
  last_message = std::move(message);
  return last_error = error;
}

// Backwards, since a GPU promises no order.
int run(Kernel kernel, unsigned blocks, unsigned threads, const void* parameter) {
  Launch launch{reinterpret_cast<uint64_t>(parameter), {}, 0};
  for (unsigned block = blocks; block-- > 0;) {
    for (unsigned thread = threads; thread-- > 0;) {
      if (const int error = kernel.run(&launch, block, thread)) {
        char message[200];
        std::snprintf(message, sizeof(message), "%s address %#lx in block %u, thread %u",
                      error == kIllegalAddress ? "illegal" : "misaligned", launch.fault, block,
                      thread);
        return fail(error, message);
      }
    }
  }
  return 0;
}

int launches = 0;

[[noreturn]] void not_simulated(const char* name) {
  std::fprintf(stderr, "The simulated card has no %s.\n", name);
  std::abort();
}

}  // namespace

extern "C" {

int cudaLaunchKernel(const void* stub, Dimensions grid, Dimensions block, void** arguments,
                     size_t shared_bytes, void* stream) {
  if (!grid.x || !block.x || block.x > 1024 || grid.y * grid.z * block.y * block.z != 1 ||
      shared_bytes) {
    return fail(kInvalidConfiguration, "invalid configuration argument");
  }
  if (stream != simulator::current_stream_handle(simulator::current_card())) {
    return fail(kInvalidConfiguration, "that is not the current stream of the current card");
  }
  ++launches;
  const Kernel kernel = kernel_for(stub);
  if (!simulator::is_capturing()) return run(kernel, grid.x, block.x, arguments[0]);
  const char* bytes = static_cast<const char*>(arguments[0]);
  simulator::capture([=, parameter = std::vector<char>(bytes, bytes + kernel.parameter_bytes)] {
    if (run(kernel, grid.x, block.x, parameter.data())) throw std::runtime_error(last_message);
  });
  return 0;
}

int simulated_launches() { return launches; }
int cudaGetLastError() { return std::exchange(last_error, 0); }
const char* cudaGetErrorString(int) { return last_message.c_str(); }

int aoti_torch_get_current_cuda_stream(int32_t card, void** stream) {
  *stream = simulator::current_stream_handle(card);
  return 0;
}

// What nvcc's own code calls when the library loads.
void __cudaRegisterFunction(void**, const void* stub, char*, const char* name) {
  names()[stub] = name;
}
void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}

// nvcc's stubs for the <<<...>>> syntax name these.
void __cudaGetKernel() { not_simulated(__func__); }
void __cudaLaunchKernel() { not_simulated(__func__); }
void __cudaPopCallConfiguration() { not_simulated(__func__); }
}
