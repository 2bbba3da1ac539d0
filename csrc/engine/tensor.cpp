// Two things here are not torch's stable C interface. They hold for each supported torch
// (tests/cuda_build checks its headers); with any other, the import fails and plain torch takes
// over. The stable ways, Tensor[] arguments and DLPack, cost more than updating a small model.
#include "tensor.h"

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <algorithm>
#include <vector>

// The first: three functions for which the stable interface has no equal.
namespace at {
class Tensor;
}
namespace at::native {
AOTI_TORCH_EXPORT bool is_neg(const Tensor& tensor);
AOTI_TORCH_EXPORT bool is_inference(const Tensor& tensor);
}  // namespace at::native
namespace torch::autograd::impl {
AOTI_TORCH_EXPORT void bump_version(const at::Tensor& tensor);
}

namespace corehooks {
namespace {

// Set on import, and never released.
PyObject *tensor_type, *parameter_type, *plain_dispatch;

// The second: a Python tensor begins with its at::Tensor, which is what a handle points to.
AtenTensorHandle handle_of(PyObject* tensor) {
  return reinterpret_cast<AtenTensorHandle>(tensor + 1);
}

// A subclass that overrides __torch_dispatch__ may have no memory, or lie about it.
bool is_plain_tensor(PyObject* object) {
  PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  if (type == tensor_type || type == parameter_type) return true;
  if (!PyType_IsSubtype(Py_TYPE(object), reinterpret_cast<PyTypeObject*>(tensor_type))) {
    return false;
  }
  PyObject* dispatch = PyObject_GetAttrString(type, "__torch_dispatch__");
  Py_XDECREF(dispatch);  // Only its identity is needed.
  PyErr_Clear();
  return dispatch == plain_dispatch;
}

bool has_no_gaps(const TensorView& view) {
  std::vector<std::pair<int64_t, int64_t>> dimensions;
  for (int64_t d = 0; d < view.dimensions; ++d) {
    if (view.shape[d] > 1) dimensions.emplace_back(view.strides[d], view.shape[d]);
  }
  std::sort(dimensions.begin(), dimensions.end());
  int64_t expected = 1;
  for (const auto& [stride, length] : dimensions) {
    if (stride != expected) return false;
    expected *= length;
  }
  return true;
}

PyObject* attribute(PyObject* owner, const char* name) {
  return owner ? PyObject_GetAttrString(owner, name) : nullptr;
}

}  // namespace

bool prepare_to_read_tensors() {
  PyObject* torch = PyImport_ImportModule("torch");
  if (!(tensor_type = attribute(torch, "Tensor")) ||
      !(parameter_type = attribute(attribute(torch, "nn"), "Parameter")) ||
      !(plain_dispatch = attribute(tensor_type, "__torch_dispatch__"))) {
    return false;
  }
  PyObject* sample = PyObject_CallNoArgs(tensor_type);
  PyObject* address = attribute(sample, "_cdata");
  const bool as_expected =
      address && PyLong_AsVoidPtr(address) == *reinterpret_cast<void**>(handle_of(sample));
  Py_XDECREF(address);
  Py_XDECREF(sample);
  if (!as_expected) {
    PyErr_SetString(PyExc_ImportError, "this torch lays out its tensors in a new way");
  }
  return as_expected;
}

bool read_tensor(PyObject* object, TensorView& view) {
  static const int32_t strided = aoti_torch_layout_strided(), meta = aoti_torch_device_type_meta();
  if (!is_plain_tensor(object)) return false;
  const AtenTensorHandle tensor = handle_of(object);
  int32_t layout;
  int64_t *shape, *strides, offset, stored_bytes;
  void* data;
  // Each returns 0 where it succeeds.
  if (aoti_torch_get_layout(tensor, &layout) || layout != strided ||
      aoti_torch_get_device_type(tensor, &view.device_type) || view.device_type == meta ||
      aoti_torch_get_device_index(tensor, &view.device_index) ||
      aoti_torch_get_dtype(tensor, &view.dtype) || aoti_torch_get_dim(tensor, &view.dimensions) ||
      aoti_torch_get_sizes(tensor, &shape) || aoti_torch_get_strides(tensor, &strides) ||
      aoti_torch_get_storage_offset(tensor, &offset) ||
      aoti_torch_get_storage_size(tensor, &stored_bytes) ||
      aoti_torch_get_data_ptr(tensor, &data)) {
    return false;
  }
  view.data = static_cast<char*>(data), view.shape = shape, view.strides = strides;
  view.size = 1, view.contiguous = true;
  int64_t last = 0;
  for (int64_t d = view.dimensions; d-- > 0;) {
    view.contiguous &= shape[d] == 1 || strides[d] == view.size;
    view.size *= shape[d];
    last += (shape[d] - 1) * strides[d];
  }
  const int64_t item = aoti_torch_dtype_element_size(view.dtype);
  view.extent = view.size ? (last + 1) * item : 0;
  view.dense = view.contiguous || has_no_gaps(view);
  view.negated = at::native::is_neg(*reinterpret_cast<const at::Tensor*>(tensor));
  view.freed = view.size && stored_bytes < offset * item + view.extent;
  // The wrappers of torch.func claim a storage, but it has no address.
  return !view.size || view.freed || reinterpret_cast<intptr_t>(data) != offset * item;
}

// Each link of the chain from the list to the storage is asked for two rows before the next.
void prefetch_tensors(PyObject* list, Py_ssize_t index, Py_ssize_t size) {
  const auto implementation = [&](Py_ssize_t ahead) -> void* const* {
    if (index + ahead >= size) return nullptr;
    PyObject* object = PyList_GetItem(list, index + ahead);
    PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
    if (type != tensor_type && type != parameter_type) return nullptr;
    return *reinterpret_cast<void***>(handle_of(object));
  };
  if (index + 6 < size) prefetch(PyList_GetItem(list, index + 6));
  if (void* const* words = implementation(4)) {
    for (int word = 0; word < 24; word += 8) prefetch(words + word);
  }
  // Its storage and its version counter. If torch moves those, this only helps less.
  if (void* const* words = implementation(2)) prefetch(words[2]), prefetch(words[5]);
}

void note_write(PyObject* object) {
  const auto& tensor = *reinterpret_cast<const at::Tensor*>(handle_of(object));
  if (!at::native::is_inference(tensor)) torch::autograd::impl::bump_version(tensor);
}

}  // namespace corehooks
