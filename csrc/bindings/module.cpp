// torchcsr._C: facts about the build, and the choice of instruction set. Importing it also runs the
// registrations in the files beside this one.
// setup.py limits it to Python's stable ABI, so that one binary runs under 3.10 and all later ones.
#include <Python.h>

#include <stdexcept>

#include "cpu/instruction_set.h"
#include "cpu/support/cache_size.h"

namespace {

using namespace torchcsr;

#ifdef __clang__
constexpr char kCompiler[] = "Clang " __clang_version__;
#else
constexpr char kCompiler[] = "GCC " __VERSION__;
#endif

PyObject* instruction_sets(PyObject*, PyObject*) {
  const auto& sets = cpu::supported_instruction_sets();
  PyObject* names = PyList_New(sets.size());
  for (size_t i = 0; names && i < sets.size(); ++i) {
    PyObject* name = PyUnicode_FromString(sets[i].name);
    if (!name || PyList_SetItem(names, i, name) < 0) Py_CLEAR(names);
  }
  return names;
}

PyObject* instruction_set(PyObject*, PyObject*) {
  return PyUnicode_FromString(cpu::active_instruction_set().name);
}

PyObject* set_instruction_set(PyObject*, PyObject* argument) {
  const char* name = PyUnicode_AsUTF8AndSize(argument, nullptr);
  if (!name) return nullptr;
  try {
    cpu::set_instruction_set(name);
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
    return nullptr;
  }
  Py_RETURN_NONE;
}

PyObject* cache_bytes(PyObject*, PyObject*) { return PyLong_FromLongLong(cpu::cache_bytes); }

PyObject* set_cache_bytes(PyObject*, PyObject* argument) {
  const long long bytes = PyLong_AsLongLong(argument);
  if (PyErr_Occurred()) return nullptr;
  cpu::cache_bytes = bytes;
  Py_RETURN_NONE;
}

PyMethodDef functions[] = {{"instruction_sets", instruction_sets, METH_NOARGS, nullptr},
                           {"instruction_set", instruction_set, METH_NOARGS, nullptr},
                           {"set_instruction_set", set_instruction_set, METH_O, nullptr},
                           {"cache_bytes", cache_bytes, METH_NOARGS, nullptr},
                           {"set_cache_bytes", set_cache_bytes, METH_O, nullptr},
                           {}};
PyModuleDef definition{PyModuleDef_HEAD_INIT, "_C", nullptr, -1, functions};

}  // namespace

PyMODINIT_FUNC PyInit__C() {
  if (cpu::supported_instruction_sets().empty()) {
    PyErr_SetString(PyExc_ImportError,
                    "torchcsr was built for another processor: install it again, here or without "
                    "TORCHCSR_NATIVE");
    return nullptr;
  }
  PyObject* module = PyModule_Create(&definition);
  if (module && PyModule_AddStringConstant(module, "compiler", kCompiler) < 0) Py_CLEAR(module);
  return module;
}
