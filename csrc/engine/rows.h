// The one way from lists of tensors to checked rows.
#pragma once

#include <Python.h>

#include <memory>
#include <string_view>
#include <vector>

#include "job.h"
#include "tensor.h"

namespace corehooks {

// Devices are not told apart: where their addresses meet, Python only takes a needless look.
struct Extent {
  uintptr_t begin, end;
  bool written;
};

// The rows that one kernel takes on one device.
struct Batch {
  int kernel;
  int32_t device_type, device_index;
  std::vector<int64_t> sizes;
  std::vector<void*> cells;
  std::vector<Py_ssize_t> indices;                         // Their places in the lists.
  Tensors written;                                         // Borrowed from the lists.
  std::shared_ptr<const std::vector<Extent>> all_written;  // Of its whole Reading, by address.
};

// This only sorts the rows. Python, which has the words for it, decides what is an error.
struct Reading {
  std::vector<Batch> batches;
  std::vector<Py_ssize_t> fallback_rows;  // Those that no kernel can take.
  bool may_overlap = false;  // Some memory is freed, or may be written through two tensors.
};

// `columns` are lists of one length. Those from `first_written` on are written.
Reading read_rows(std::string_view op, const std::vector<Tensors>& columns, int first_written);

// Reads the tensors of a Reading again, which saves sorting them. Those of the first column, which
// no op writes, may be others. Returns false, and spoils the batches, if anything else has changed.
bool reread_rows(const std::vector<Batch*>& batches, const std::vector<Tensors>& columns);

// Storage for the Scalars of any kernel.
struct alignas(8) AnyScalars {
  char bytes[128];
};
AnyScalars scalars_for(int kernel, Arguments& arguments);
const std::vector<const char*>& row_scalar_names(int kernel);

}  // namespace corehooks
