// The one way from lists of tensors to checked rows. It remembers nothing between calls.
#pragma once

#include <Python.h>

#include <string_view>
#include <vector>

#include "job.h"

namespace corehooks {

// The rows that one kernel takes on one device.
struct Batch {
  int kernel;
  int32_t device_type, device_index;
  std::vector<int64_t> sizes;
  std::vector<void*> cells;
  std::vector<Py_ssize_t> indices;  // Their places in the lists.
  std::vector<PyObject*> written;   // Borrowed from the lists.
};

// This only sorts the rows. Python, which has the words for it, decides what is an error.
struct Reading {
  std::vector<Batch> batches;
  std::vector<Py_ssize_t> fallback_rows;  // Those that no kernel can take.
  bool may_overlap = false;  // Some memory is freed, or may be written through two tensors.
};

// `columns` are lists of one length. Those from `first_written` on are written.
Reading read_rows(std::string_view op, const std::vector<PyObject*>& columns, int first_written);

// Storage for the Scalars of any kernel.
struct alignas(8) AnyScalars {
  char bytes[128];
};
AnyScalars scalars_for(int kernel, Arguments& arguments);

}  // namespace corehooks
