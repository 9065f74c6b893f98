// Python callables for paths that run once a layer. They are made and called several times faster than
// pybind11's, which match overloads and convert arguments.
#pragma once

#include <functional>
#include <stdexcept>
#include <unordered_map>

#include "python/bindings.h"

namespace stepkit::python {

// Positional arguments, then the values of those that `names` lists.
struct Arguments {
  PyObject* const* values;
  size_t positional;
  PyObject* names;  // a tuple, or null

  size_t size() const { return positional + (names ? static_cast<size_t>(PyTuple_GET_SIZE(names)) : 0); }
  Arguments without_first() const { return {values + 1, positional - 1, names}; }
  py::handle first() const {
    if (positional == 0) throw py::type_error("expected a positional argument");
    return values[0];
  }
  // Null if there is no such keyword argument.
  PyObject* keyword(const char* name) const {
    for (size_t i = positional; i < size(); ++i) {
      if (PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(names, i - positional), name) == 0)
        return values[i];
    }
    return nullptr;
  }
  // Null if the call raised, which costs far less than a C++ exception.
  PyObject* pass_to(py::handle function) const {
    return PyObject_Vectorcall(function.ptr(), values, positional, names);
  }
};

inline PyObject* none() { return py::none().release().ptr(); }

// Throws it again inside a function of pybind11's, which knows the Python class of each C++ exception.
inline void set_python_error(const std::exception_ptr& error) {
  const py::cpp_function raise([error] { std::rethrow_exception(error); });
  Py_XDECREF(PyObject_CallNoArgs(raise.ptr()));
}

// `body` returns a new reference, or null with a Python error set.
template <class Body>
PyObject* with_python_errors(Body&& body) {
  try {
    return body();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (...) {
    set_python_error(std::current_exception());
  }
  return nullptr;
}

using FastFunction = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t, PyObject*);

inline PyMethodDef fast_method(const char* name, FastFunction function, const char* doc = nullptr) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)),
          METH_FASTCALL | METH_KEYWORDS, doc};
}

// Each takes over a new reference.
inline py::object stolen(PyObject* result) { return py::reinterpret_steal<py::object>(result); }
inline py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return stolen(result);
}

// A name that attributes are looked up by. Python's cache of those is for interned strings.
inline py::str interned(const char* name) { return checked(PyUnicode_InternFromString(name)); }

// Calls with no conversion of arguments or result, which is several times quicker than pybind11's way.
template <class... Given>
py::object invoke(py::handle function, const Given&... given) {
  PyObject* const values[] = {given.ptr()..., nullptr};
  return checked(PyObject_Vectorcall(function.ptr(), values, sizeof...(given), nullptr));
}
template <class... Given>
py::object call_method(py::handle object, py::handle name, const Given&... given) {
  PyObject* const values[] = {object.ptr(), given.ptr()...};
  return checked(PyObject_VectorcallMethod(name.ptr(), values, 1 + sizeof...(given), nullptr));
}
inline bool holds(py::handle condition) { return PyObject_IsTrue(invoke(condition).ptr()); }
inline int64_t to_int(py::handle number) { return PyLong_AsLongLong(number.ptr()); }

// For after a call that has failed. An error is dropped, but an interrupt is thrown.
inline void ignore_error() {
  if (!PyErr_ExceptionMatches(PyExc_Exception)) throw py::error_already_set();
  PyErr_Clear();
}

// While it lives, making an object cannot start the garbage collector, which may free anything.
class CollectorPaused {
 public:
  CollectorPaused() = default;
  CollectorPaused(const CollectorPaused&) = delete;
  ~CollectorPaused() {
    if (was_on_) PyGC_Enable();
  }

 private:
  const bool was_on_ = PyGC_Disable();
};

// `body` takes Arguments.
template <class Body>
py::object callable(Body body) {
  static PyMethodDef method = fast_method("stepkit_hook", [](PyObject* self, PyObject* const* values,
                                                             Py_ssize_t count, PyObject* names) {
    Body& stored = *static_cast<Body*>(PyCapsule_GetPointer(self, nullptr));
    return with_python_errors([&] { return stored(Arguments{values, static_cast<size_t>(count), names}); });
  });
  const auto destroy = [](PyObject* self) { delete static_cast<Body*>(PyCapsule_GetPointer(self, nullptr)); };
  const py::object state = checked(PyCapsule_New(new Body(std::move(body)), nullptr, destroy));
  py::object function = checked(PyCFunction_New(&method, state.ptr()));
  PyObject_GC_UnTrack(function.ptr());  // the collector cannot see into a capsule anyway
  return function;
}

// A weak reference with a native callback, since one in Python would swallow a Ctrl-C. The callback is not
// called once this is destroyed, although the garbage collector may have queued it by then.
class WeakRef {
 public:
  WeakRef(py::handle object, std::function<void()> on_death) {
    static const py::handle dispatch = callable([](const Arguments& arguments) {
                                         if (const auto wanted = callbacks().extract(arguments.first().ptr()))
                                           wanted.mapped()();
                                         return none();
                                       }).release();
    reference_ = checked(PyWeakref_NewRef(object.ptr(), dispatch.ptr()));
    callbacks()[reference_.ptr()] = std::move(on_death);
  }
  WeakRef(WeakRef&&) = default;
  ~WeakRef() { callbacks().erase(reference_.ptr()); }
  py::object operator()() const { return reference_(); }

 private:
  // By reference. It is leaked, since objects die until the process ends.
  static std::unordered_map<PyObject*, std::function<void()>>& callbacks() {
    static auto& all = *new std::unordered_map<PyObject*, std::function<void()>>;
    return all;
  }

  py::object reference_;
};

// Makes `body(Self&, Arguments)` a method of a pybind11 class. `Body` is a lambda that captures nothing.
template <class Self, class Body>
void add_fast_method(py::handle type, const char* name, const char* doc, Body body) {
  static const Body stored = body;
  static PyMethodDef method = fast_method(
      name,
      [](PyObject* self, PyObject* const* values, Py_ssize_t count, PyObject* names) {
        return with_python_errors([&] {
          return stored(py::handle(self).cast<Self&>(), Arguments{values, static_cast<size_t>(count), names});
        });
      },
      doc);
  type.attr(name) = checked(PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(type.ptr()), &method));
}

}  // namespace stepkit::python
