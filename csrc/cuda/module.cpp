// The Python module corehooks.ops._cuda, which only offers its launcher to corehooks.ops._cpu.
#include <Python.h>

#include "launch.h"

PyMODINIT_FUNC PyInit__cuda() {
  using namespace corehooks;
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_cuda", nullptr, -1, nullptr};
  PyObject* capsule =
      PyCapsule_New(const_cast<Launcher*>(cuda::launcher()), kLauncherCapsule, nullptr);
  PyObject* module = capsule ? PyModule_Create(&definition) : nullptr;
  if (module && PyModule_AddObjectRef(module, "launcher", capsule) != 0) Py_CLEAR(module);
  Py_XDECREF(capsule);
  return module;
}
