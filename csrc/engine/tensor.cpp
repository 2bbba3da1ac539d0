// There are two ways to a tensor. The quick one leans on what torch does not promise, and is taken
// only on the versions whose headers tests/cuda_build checks. Any later one gets the stable way.
#include "tensor.h"

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <algorithm>
#include <cstdio>
#include <vector>

#if __has_include(<dlfcn.h>)
#include <dlfcn.h>
#endif

// For the quick way: three functions for which the stable interface has no equal.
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

constexpr std::pair<int, int> kNewestCheckedTorch{2, 16};

// Set on import, and never released.
PyObject *tensor_type, *parameter_type, *plain_dispatch, *increment_version;
// torch_tensor_from_pyobject, which came with torch 2.14. Null where the quick way is taken.
AOTITorchError (*new_stable_handle)(void* tensor, AtenTensorHandle* handle);

// The quick way: a Python tensor begins with its at::Tensor, which is what a handle points to.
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

bool refuse(const char* reason) {
  PyErr_SetString(PyExc_ImportError, reason);
  return false;
}

bool is_checked_version(PyObject* torch) {
  PyObject* version = attribute(torch, "__version__");
  const char* text = version ? PyUnicode_AsUTF8AndSize(version, nullptr) : nullptr;
  std::pair<int, int> number;
  const bool parsed = text && std::sscanf(text, "%d.%d", &number.first, &number.second) == 2;
  Py_XDECREF(version);
  return parsed && number <= kNewestCheckedTorch;
}

bool prepare_the_stable_way(PyObject* torch) {
#if __has_include(<dlfcn.h>)
  new_stable_handle = reinterpret_cast<decltype(new_stable_handle)>(
      dlsym(RTLD_DEFAULT, "torch_tensor_from_pyobject"));
#endif
  increment_version =
      attribute(attribute(attribute(torch, "autograd"), "graph"), "increment_version");
  return (new_stable_handle && increment_version) ||
         refuse("this torch is newer than this corehooks knows how to read tensors from");
}

bool prepare_the_quick_way() {
  PyObject* sample = PyObject_CallNoArgs(tensor_type);
  PyObject* address = attribute(sample, "_cdata");
  const bool as_expected =
      address && PyLong_AsVoidPtr(address) == *reinterpret_cast<void**>(handle_of(sample));
  Py_XDECREF(address);
  Py_XDECREF(sample);
  return as_expected || refuse("this torch lays out its tensors in a new way");
}

// All of the view but `negated`. What it points to belongs to the tensor, and not to the handle.
bool read_handle(AtenTensorHandle tensor, TensorView& view) {
  static const int32_t strided = aoti_torch_layout_strided(), meta = aoti_torch_device_type_meta();
  static const int32_t float32 = aoti_torch_dtype_float32();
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
  const int64_t item = view.dtype == float32 ? 4 : aoti_torch_dtype_element_size(view.dtype);
  view.extent = view.size ? (last + 1) * item : 0;
  view.dense = view.contiguous || has_no_gaps(view);
  view.freed = view.size && stored_bytes < offset * item + view.extent;
  // The wrappers of torch.func claim a storage, but it has no address.
  return !view.size || view.freed || reinterpret_cast<intptr_t>(data) != offset * item;
}

bool read_the_stable_way(PyObject* object, TensorView& view) {
  PyObject* negated = PyObject_CallMethod(object, "is_neg", nullptr);
  view.negated = negated != Py_False;
  Py_XDECREF(negated);
  PyErr_Clear();
  AtenTensorHandle handle;
  if (new_stable_handle(object, &handle)) return false;
  const bool readable = read_handle(handle, view);
  aoti_torch_delete_tensor_object(handle);
  return readable;
}

}  // namespace

bool prepare_to_read_tensors() {
  PyObject* torch = PyImport_ImportModule("torch");
  if (!(tensor_type = attribute(torch, "Tensor")) ||
      !(parameter_type = attribute(attribute(torch, "nn"), "Parameter")) ||
      !(plain_dispatch = attribute(tensor_type, "__torch_dispatch__"))) {
    return false;
  }
  return is_checked_version(torch) ? prepare_the_quick_way() : prepare_the_stable_way(torch);
}

bool read_tensor(PyObject* object, TensorView& view) {
  if (!is_plain_tensor(object)) return false;
  if (new_stable_handle) return read_the_stable_way(object, view);
  view.negated = at::native::is_neg(*reinterpret_cast<const at::Tensor*>(handle_of(object)));
  return read_handle(handle_of(object), view);
}

// Each link of the chain from an object to its part is asked for some places before the next.
void prefetch_tensors(const Tensors& tensors, size_t index, Part part) {
  constexpr size_t kLead = 6;
  if (new_stable_handle) return;
  const auto implementation = [&](size_t at) -> void* const* {
    PyObject* type =
        at < tensors.size() ? reinterpret_cast<PyObject*>(Py_TYPE(tensors[at])) : nullptr;
    if (type != tensor_type && type != parameter_type) return nullptr;
    return *reinterpret_cast<void***>(handle_of(tensors[at]));
  };
  if (index + 3 * kLead < tensors.size()) prefetch(tensors[index + 3 * kLead]);
  if (void* const* words = implementation(index + 2 * kLead)) {
    for (int word = 0; word < 24; word += 8) prefetch(words + word);
  }
  if (void* const* words = implementation(index + kLead)) {
    const char* start = static_cast<const char*>(words[static_cast<int>(part)]);
    prefetch(start), prefetch(start + 56);  // It may cross into the next cache line.
  }
}

void note_writes(const Tensors& tensors) {
  for (size_t index = 0; index < tensors.size(); ++index) {
    if (new_stable_handle) {
      Py_XDECREF(PyObject_CallFunctionObjArgs(increment_version, tensors[index], nullptr));
      continue;
    }
    prefetch_tensors(tensors, index, Part::kVersion);
    const auto& tensor = *reinterpret_cast<const at::Tensor*>(handle_of(tensors[index]));
    if (!at::native::is_inference(tensor)) torch::autograd::impl::bump_version(tensor);
  }
}

}  // namespace corehooks
