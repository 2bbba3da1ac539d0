// The Python module corehooks.ops._cpu: reads rows, and hands them to any launcher.
#include <Python.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>

#include "../cpu/launch.h"
#include "rows.h"
#include "tensor.h"

namespace corehooks {
namespace {

constexpr const char* kBatchCapsule = "corehooks.Batch";

struct PythonError {};  // Python's own exception is set.

template <class T>
T* checked(T* pointer) {
  if (!pointer) throw PythonError{};
  return pointer;
}

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

class WithoutTheLock {
  PyThreadState* state_ = PyEval_SaveThread();

 public:
  ~WithoutTheLock() { PyEval_RestoreThread(state_); }
};

template <PyObject* (*Function)(PyObject*)>
PyObject* guarded(PyObject*, PyObject* arguments) try {
  return Function(arguments);
} catch (const PythonError&) {
  return nullptr;
} catch (const std::bad_alloc&) {
  return PyErr_NoMemory();
} catch (const std::exception& error) {
  return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
}

class Keywords final : public Arguments {
 public:
  Keywords(PyObject* dict, const Batch& batch) : dict_(dict), batch_(batch) {}

  double number(const char* name) override { return as_double(get(name)); }

  void numbers(const char* name, float* values, int count) override {
    for (int i = 0; i < count; ++i) {
      const Owned item(checked(PySequence_GetItem(get(name), i)));
      values[i] = static_cast<float>(as_double(item.get()));
    }
  }

  Scalar scalar(const char* name) override {
    TensorView view;
    if (!read_tensor(get(name), view)) return {nullptr, static_cast<float>(number(name))};
    return {floats(name, 1), 0};
  }

  float* floats(const char* name, int64_t size) const {
    TensorView view;
    if (!read_tensor(get(name), view) || view.size != size ||
        view.dtype != aoti_torch_dtype_float32() || !view.contiguous || view.negated ||
        view.freed || view.device_type != batch_.device_type ||
        view.device_index != batch_.device_index) {
      throw std::invalid_argument(std::string(name) + " must be float32, and beside the tensors");
    }
    return reinterpret_cast<float*>(view.data);
  }

  // Each keyword is one number for all rows, or a list with one for each row of the columns.
  std::vector<float> row_scalars() {
    const auto& names = row_scalar_names(batch_.kernel);
    std::vector<float> values(names.size() * batch_.indices.size());
    for (size_t i = 0; i < names.size(); ++i) {
      PyObject* given = get(names[i]);
      const bool is_list = PyList_Check(given);
      const double common = is_list ? 0 : as_double(given);
      for (size_t row = 0; row < batch_.indices.size(); ++row) {
        values[row * names.size() + i] = static_cast<float>(
            is_list ? as_double(checked(PyList_GetItem(given, batch_.indices[row]))) : common);
      }
    }
    return values;
  }

 private:
  PyObject* get(const char* name) const {
    if (PyObject* value = PyDict_GetItemString(dict_, name)) return value;
    throw std::invalid_argument(std::string("the op needs ") + name);
  }

  static double as_double(PyObject* object) {
    const double value = PyFloat_AsDouble(object);
    if (value == -1 && PyErr_Occurred()) throw PythonError{};
    return value;
  }

  PyObject* dict_;
  const Batch& batch_;
};

Batch& batch_in(PyObject* capsule) {
  return *static_cast<Batch*>(checked(PyCapsule_GetPointer(capsule, kBatchCapsule)));
}

const Launcher& launcher_in(PyObject* capsule) {
  return *static_cast<Launcher*>(checked(PyCapsule_GetPointer(capsule, kLauncherCapsule)));
}

Job job_of(const Batch& batch) {
  const Rows rows{static_cast<int64_t>(batch.sizes.size()), batch.sizes.data(), batch.cells.data()};
  return {batch.kernel, rows, batch.device_index, {}, nullptr, nullptr, nullptr};
}

Owned list_of(const std::vector<Py_ssize_t>& numbers) {
  Owned list(checked(PyList_New(numbers.size())));
  for (size_t i = 0; i < numbers.size(); ++i) {
    PyList_SetItem(list.get(), i, checked(PyLong_FromSsize_t(numbers[i])));
  }
  return list;
}

template <class T>
Owned bytes_of(const std::vector<T>& values) {
  const char* start = reinterpret_cast<const char*>(values.data());
  return Owned(checked(PyBytes_FromStringAndSize(start, values.size() * sizeof(T))));
}

std::vector<PyObject*> items_of(PyObject* list) {
  if (!PyList_Check(list)) throw std::invalid_argument("expected a list");
  std::vector<PyObject*> items(PyList_Size(list));
  for (size_t i = 0; i < items.size(); ++i) items[i] = PyList_GetItem(list, i);
  return items;
}

std::vector<Tensors> columns_in(PyObject* lists) {
  std::vector<Tensors> columns;
  for (PyObject* list : items_of(lists)) {
    if (columns.emplace_back(items_of(list)).size() != columns[0].size()) {
      throw std::invalid_argument("the columns must be of one length");
    }
  }
  if (columns.empty()) throw std::invalid_argument("there are no columns");
  return columns;
}

// read(op, columns, first_written) -> ([(batch, a row of it)], fallback rows, may overlap)
PyObject* read(PyObject* arguments) {
  const char* op;
  PyObject* lists;
  int first_written;
  if (!PyArg_ParseTuple(arguments, "sO!i", &op, &PyList_Type, &lists, &first_written)) {
    return nullptr;
  }
  Reading reading = read_rows(op, columns_in(lists), first_written);
  const Owned batches(checked(PyList_New(reading.batches.size())));
  for (size_t i = 0; i < reading.batches.size(); ++i) {
    auto batch = std::make_unique<Batch>(std::move(reading.batches[i]));
    const Owned capsule(checked(PyCapsule_New(batch.get(), kBatchCapsule, [](PyObject* self) {
      delete static_cast<Batch*>(PyCapsule_GetPointer(self, kBatchCapsule));
    })));
    const Py_ssize_t first = batch.release()->indices[0];
    PyList_SetItem(batches.get(), i, checked(Py_BuildValue("On", capsule.get(), first)));
  }
  return Py_BuildValue("OOO", batches.get(), list_of(reading.fallback_rows).get(),
                       reading.may_overlap ? Py_True : Py_False);
}

// reread(all batches of one read, columns) -> whether they now describe those columns
PyObject* reread(PyObject* arguments) {
  PyObject *capsules, *lists;
  if (!PyArg_ParseTuple(arguments, "O!O!", &PyList_Type, &capsules, &PyList_Type, &lists)) {
    return nullptr;
  }
  std::vector<Batch*> batches(PyList_Size(capsules));
  for (size_t i = 0; i < batches.size(); ++i) batches[i] = &batch_in(PyList_GetItem(capsules, i));
  return PyBool_FromLong(reread_rows(batches, columns_in(lists)));
}

PyObject* rows(PyObject* batch) { return list_of(batch_in(batch).indices).release(); }

PyObject* count_partials(PyObject* arguments) {
  PyObject *launcher, *batch;
  if (!PyArg_ParseTuple(arguments, "OO", &launcher, &batch)) return nullptr;
  return PyLong_FromLongLong(launcher_in(launcher).count_partials(job_of(batch_in(batch))));
}

// launch(launcher, batch, keywords). The batch's tensors must be as they were when it was read.
PyObject* launch(PyObject* arguments) {
  PyObject *launcher_capsule, *batch_capsule, *dict;
  if (!PyArg_ParseTuple(arguments, "OOO!", &launcher_capsule, &batch_capsule, &PyDict_Type,
                        &dict)) {
    return nullptr;
  }
  const Launcher& launcher = launcher_in(launcher_capsule);
  const Batch& batch = batch_in(batch_capsule);
  Keywords keywords(dict, batch);
  const AnyScalars scalars = scalars_for(batch.kernel, keywords);
  Job job = job_of(batch);
  job.scalars = &scalars;
  const std::vector<float> row_scalars = keywords.row_scalars();
  job.row_scalars = row_scalars.data();
  job.skip = keywords.scalar("skip");
  if (const int64_t partials = launcher.count_partials(job)) {
    job.partials = keywords.floats("partials", partials);
  }
  note_writes(batch.written);
  {
    const WithoutTheLock unlocked;
    launcher.launch(job);
  }
  Py_RETURN_NONE;
}

// identities(dicts) -> bytes that change with any key or value, or None if one is no dict.
PyObject* identities(PyObject* list) {
  const std::vector<PyObject*> dicts = items_of(list);
  std::vector<PyObject*> found;
  found.reserve(7 * dicts.size());
  for (size_t index = 0; index < dicts.size(); ++index) {
    if (index + 8 < dicts.size()) prefetch(dicts[index + 8]);
    PyObject *dict = dicts[index], *key, *value;
    if (!PyDict_CheckExact(dict) && !PyDict_Check(dict)) Py_RETURN_NONE;
    // By its size, since looking at the entries of an empty dict would only wait for memory.
    Py_ssize_t position = 0;
    for (Py_ssize_t left = PyDict_Size(dict); left && PyDict_Next(dict, &position, &key, &value);
         --left) {
      found.push_back(key);
      found.push_back(value);
    }
    found.push_back(nullptr);
  }
  return bytes_of(found).release();
}

// describe(tensors) -> (bytes of their layouts, bytes of their addresses, the unreadable rows)
PyObject* describe(PyObject* list) {
  const Tensors tensors = items_of(list);
  const Py_ssize_t count = tensors.size();
  std::vector<int64_t> layouts;
  std::vector<const char*> addresses;
  std::vector<Py_ssize_t> unreadable;
  layouts.reserve(6 * count), addresses.reserve(count);
  for (Py_ssize_t index = 0; index < count; ++index) {
    prefetch_tensors(tensors, index);
    TensorView view;
    if (!read_tensor(tensors[index], view)) {
      unreadable.push_back(index);
      layouts.push_back(-1);
      continue;
    }
    const uint8_t kind[8] = {uint8_t(view.dtype),
                             uint8_t(view.device_type),
                             uint8_t(view.device_index),
                             uint8_t(view.dimensions),
                             view.negated,
                             view.freed};
    std::memcpy(&layouts.emplace_back(), kind, sizeof(kind));
    for (int64_t d = 0; d < view.dimensions; ++d) {
      layouts.push_back(view.shape[d]), layouts.push_back(view.strides[d]);
    }
    addresses.push_back(view.data);
  }
  return Py_BuildValue("OOO", bytes_of(layouts).get(), bytes_of(addresses).get(),
                       list_of(unreadable).get());
}

// gradients(tensors) -> the `grad` of each
PyObject* gradients(PyObject* list) {
  // A subclass's `grad` may run any Python, so the tensors are held.
  const Owned held(checked(PySequence_List(list))),
      name(checked(PyUnicode_InternFromString("grad")));
  const Tensors tensors = items_of(held.get());
  Owned result(checked(PyList_New(tensors.size())));
  for (size_t index = 0; index < tensors.size(); ++index) {
    prefetch_tensors(tensors, index, Part::kAutograd);
    PyList_SetItem(result.get(), index, checked(PyObject_GetAttr(tensors[index], name.get())));
  }
  return result.release();
}

PyMethodDef functions[] = {{"gradients", guarded<gradients>, METH_O, nullptr},
                           {"identities", guarded<identities>, METH_O, nullptr},
                           {"describe", guarded<describe>, METH_O, nullptr},
                           {"read", guarded<read>, METH_VARARGS, nullptr},
                           {"reread", guarded<reread>, METH_VARARGS, nullptr},
                           {"rows", guarded<rows>, METH_O, nullptr},
                           {"count_partials", guarded<count_partials>, METH_VARARGS, nullptr},
                           {"launch", guarded<launch>, METH_VARARGS, nullptr},
                           {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_cpu", nullptr, -1, functions};

bool add(PyObject* module, const char* name, const Launcher* launcher) {
  if (!launcher) return PyModule_AddObjectRef(module, name, Py_None) == 0;
  const Owned capsule(PyCapsule_New(const_cast<Launcher*>(launcher), kLauncherCapsule, nullptr));
  return PyModule_AddObjectRef(module, name, capsule.get()) == 0;
}

}  // namespace
}  // namespace corehooks

PyMODINIT_FUNC PyInit__cpu() {
  using namespace corehooks;
  Owned module(prepare_to_read_tensors() ? PyModule_Create(&definition) : nullptr);
  const bool whole = module && add(module.get(), "portable", cpu::portable_launcher()) &&
                     add(module.get(), "avx2", cpu::avx2_launcher()) &&
                     add(module.get(), "avx512", cpu::avx512_launcher()) &&
                     PyModule_AddIntConstant(module.get(), "MOST_AVERAGES", kMostAverages) == 0;
  return whole ? module.release() : nullptr;
}
