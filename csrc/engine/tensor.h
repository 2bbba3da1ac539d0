// Reads a Python tensor in a few nanoseconds, and takes no reference: one would break swap_tensors.
#pragma once

#include <Python.h>

#include <cstdint>
#include <vector>

namespace corehooks {

// It points into the tensor, and is good until Python code runs again.
struct TensorView {
  char* data;
  int64_t size, dimensions;
  const int64_t *shape, *strides;
  int64_t extent;  // The bytes from the start of its first element to the end of its last.
  int32_t dtype, device_type, device_index;
  bool contiguous;
  bool dense;    // It has no gaps, and no element twice.
  bool negated;  // A lazy view, whose memory holds the opposite values.
  bool freed;    // Its storage has been shrunk under it, as offloading does.
};

// Returns false, with ImportError set, if it has no way to read this torch's tensors.
bool prepare_to_read_tensors();

// Returns false for what is no strided tensor with memory of its own.
bool read_tensor(PyObject* object, TensorView& view);

// A hint, which is harmless for any address.
inline void prefetch([[maybe_unused]] const void* address) {
#ifdef __GNUC__
  __builtin_prefetch(address);
  asm volatile("");  // GCC drops the calls of a function that does nothing but prefetch.
#endif
}

// Borrowed from a Python list.
using Tensors = std::vector<PyObject*>;

// By the word of a TensorImpl that points to it. If torch moves those, prefetching only helps less.
enum class Part { kStorage = 2, kAutograd = 3, kVersion = 5 };

// Asks the processor for the tensors after this index, since waiting is most of read_tensor's time.
void prefetch_tensors(const Tensors& tensors, size_t index, Part part = Part::kStorage);

// Lets autograd notice a write between forward and backward.
void note_writes(const Tensors& tensors);

}  // namespace corehooks
