// Packs facts about many Python objects into bytes, so that one comparison tells of any change.
//
// From Python, asking a thousand tensors for these takes longer than averaging them. Tensors are
// read through DLPack's C interface, which holds no reference: one would break swap_tensors.
// Each function returns None for what it cannot read, and ops/_changes.py then does it in Python.
#include <ATen/dlpack.h>
#include <Python.h>

#include <cstdint>
#include <new>
#include <vector>

namespace {

// Set on import, and never released.
PyObject* tensor_type;
PyObject* plain_dispatch;
DLPackDLTensorFromPyObjectNoSync describe;

using Words = std::vector<int64_t>;

int64_t identity(const void* pointer) { return reinterpret_cast<intptr_t>(pointer); }

PyObject* to_bytes(const Words& words) {
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words.data()),
                                   words.size() * sizeof(int64_t));
}

// `read(item)` returns false, perhaps with an exception set, for an item that it cannot read.
template <class Read, class Result>
PyObject* pack(PyObject* list, Read read, Result result) try {
  if (!PyList_Check(list)) return PyErr_Format(PyExc_TypeError, "expected a list");
  for (Py_ssize_t index = 0; index < PyList_Size(list); ++index) {
    if (!read(PyList_GetItem(list, index))) {
      if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return nullptr;
      PyErr_Clear();
      Py_RETURN_NONE;
    }
  }
  return result();
} catch (const std::bad_alloc&) {
  return PyErr_NoMemory();
}

// A subclass that overrides __torch_dispatch__ may have no memory, or lie about it.
bool is_plain_tensor(PyObject* type) {
  if (PyObject_IsSubclass(type, tensor_type) != 1) return false;
  PyObject* dispatch = PyObject_GetAttrString(type, "__torch_dispatch__");
  Py_XDECREF(dispatch);  // Only its identity is needed.
  return dispatch == plain_dispatch;
}

PyObject* tensors(PyObject*, PyObject* list) {
  Words layouts, addresses;
  PyObject* plain_type = nullptr;
  const auto read = [&](PyObject* item) {
    PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(item));
    if (type != plain_type && !is_plain_tensor(type)) return false;
    plain_type = type;
    DLTensor tensor;
    if (describe(item, &tensor) != 0) return false;
    addresses.push_back(identity(tensor.data) + tensor.byte_offset);
    layouts.push_back(int64_t{tensor.device.device_type} << 32 | uint32_t(tensor.device.device_id));
    layouts.push_back(int64_t{tensor.ndim} << 16 | tensor.dtype.code << 8 | tensor.dtype.bits);
    for (int dim = 0; dim < tensor.ndim; ++dim) {
      layouts.push_back(tensor.shape[dim]);
      layouts.push_back(tensor.strides[dim]);
    }
    return true;
  };
  return pack(list, read,
              [&] { return Py_BuildValue("NN", to_bytes(layouts), to_bytes(addresses)); });
}

template <bool ByType>
PyObject* entries(PyObject*, PyObject* list) {
  Words words;
  const auto read = [&](PyObject* dict) {
    if (!PyDict_Check(dict)) return false;
    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &value);) {
      words.push_back(identity(key));
      words.push_back(ByType ? identity(Py_TYPE(value)) : identity(value));
    }
    words.push_back(0);
    return true;
  };
  return pack(list, read, [&] { return to_bytes(words); });
}

PyMethodDef functions[] = {{"tensors", tensors, METH_O, nullptr},
                           {"entries", entries<false>, METH_O, nullptr},
                           {"entry_types", entries<true>, METH_O, nullptr},
                           {}};
PyModuleDef module = {PyModuleDef_HEAD_INIT, "_fingerprint", nullptr, -1, functions};

PyObject* attribute(PyObject* owner, const char* name) {
  return owner && !PyErr_Occurred() ? PyObject_GetAttrString(owner, name) : nullptr;
}

}  // namespace

PyMODINIT_FUNC PyInit__fingerprint() {
  tensor_type = attribute(PyImport_ImportModule("torch"), "Tensor");
  plain_dispatch = attribute(tensor_type, "__torch_dispatch__");
  PyObject* capsule = attribute(tensor_type, "__dlpack_c_exchange_api__");
  const auto* api = static_cast<const DLPackExchangeAPI*>(
      capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : nullptr);
  if (!api || api->header.version.major != DLPACK_MAJOR_VERSION ||
      !api->dltensor_from_py_object_no_sync) {
    PyErr_Clear();
    return PyErr_Format(PyExc_ImportError, "this torch has no DLPack %d interface for C",
                        DLPACK_MAJOR_VERSION);
  }
  describe = api->dltensor_from_py_object_no_sync;
  return PyModule_Create(&module);
}
