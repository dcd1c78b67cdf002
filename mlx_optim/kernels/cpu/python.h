// Python's lists of mx.array, through its stable C interface, so that no Python header is needed.

#pragma once

#include <mutex>
#include <stdexcept>
#include <utility>
#include <vector>

#include "mlx/array.h"

extern "C" {
struct PyObject;
extern PyObject* PyExc_RuntimeError;
PyObject* PyList_New(ssize_t);
PyObject* PyList_GetItem(PyObject*, ssize_t);
int PyList_SetItem(PyObject*, ssize_t, PyObject*);
ssize_t PyList_Size(PyObject*);
PyObject* PyObject_CallFunctionObjArgs(PyObject*, ...);
int PyObject_IsInstance(PyObject*, PyObject*);
PyObject* Py_BuildValue(const char*, ...);
int PyObject_GC_IsTracked(PyObject*);
void PyObject_GC_UnTrack(void*);
void Py_IncRef(PyObject*);
void Py_DecRef(PyObject*);
void PyErr_SetString(PyObject*, const char*);
PyObject* PyErr_Occurred();
void PyErr_Clear();
int PyGILState_Ensure();
void PyGILState_Release(int);
}

namespace python {

using mlx::core::array;

static size_t header_bytes;
static PyObject *array_type, *new_array;

// Owns one reference.
class Object {
 public:
  explicit Object(PyObject* object) : object_(object) {
    if (!object) throw std::runtime_error("[mlx_optim] A call into Python failed.");
  }
  Object(Object&& other) : object_(other.release()) {}
  ~Object() { Py_DecRef(object_); }
  PyObject* get() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }

 private:
  PyObject* object_;
};

// A compute thread must not wait for the GIL, so it queues references here to be released later.
// The lock and the queue are never destroyed, since MLX's threads may outlive this library's
// statics.
static auto& unwanted_lock = *new std::mutex;
static auto& unwanted = *new std::vector<PyObject*>;

static void release_later(PyObject* object) {
  std::lock_guard lock(unwanted_lock);
  unwanted.push_back(object);
}

static void release_unwanted() {
  std::vector<PyObject*> objects;
  {
    std::lock_guard lock(unwanted_lock);
    objects.swap(unwanted);
  }
  for (PyObject* object : objects) Py_DecRef(object);
}

// nanobind keeps the offset of the C++ object just after Python's header. Linking to nanobind would
// tie us to its version, so proof.py tests this layout in a child process instead.
static array& unwrap(PyObject* object) {
  if (!object || PyObject_IsInstance(object, array_type) != 1) {
    throw std::invalid_argument("[mlx_optim] Expected an mx.array.");
  }
  char* bytes = reinterpret_cast<char*>(object);
  return *reinterpret_cast<array*>(bytes + *reinterpret_cast<int32_t*>(bytes + header_bytes));
}

static Object wrap(const array& value) {
  Object object(PyObject_CallFunctionObjArgs(new_array, nullptr));
  unwrap(object.get()).overwrite_descriptor(value);
  // An array refers to no Python object, and tracking thousands per step would trigger the GC.
  if (PyObject_GC_IsTracked(object.get())) PyObject_GC_UnTrack(object.get());
  return object;
}

static std::vector<array> unwrap_all(PyObject* list) {
  std::vector<array> arrays;
  for (ssize_t i = 0; i < PyList_Size(list); i++) arrays.push_back(unwrap(PyList_GetItem(list, i)));
  return arrays;
}

static Object wrap_all(const std::vector<array>& arrays) {
  Object list(PyList_New(arrays.size()));
  for (size_t i = 0; i < arrays.size(); i++)
    PyList_SetItem(list.get(), i, wrap(arrays[i]).release());
  return list;
}

static std::vector<array> call(PyObject* function, const std::vector<array>& arrays) {
  struct Lock {
    int state = PyGILState_Ensure();
    ~Lock() { PyErr_Clear(), PyGILState_Release(state); }
  } lock;
  return unwrap_all(
      Object(PyObject_CallFunctionObjArgs(function, wrap_all(arrays).get(), nullptr)).get());
}

// Runs the body of an entry point, whose exceptions must become Python's.
template <typename Body>
static PyObject* guarded(Body body) {
  try {
    return body().release();
  } catch (const std::exception& error) {
    if (!PyErr_Occurred()) PyErr_SetString(PyExc_RuntimeError, error.what());
    return nullptr;
  }
}

static Object none() { return Object(Py_BuildValue("")); }

}  // namespace python
