// Finds the tensors among a call's arguments and results, and makes a copy of the arguments without them.
#pragma once

#include <algorithm>

#include "torch/storage.h"

namespace stepkit::torch {

inline bool is_sequence(PyObject* object) { return PyTuple_Check(object) || PyList_CheckExact(object); }

// Calls `visit` with each item of nested tuples and lists. It descends at most four levels.
template <class Visit>
void for_each_leaf(PyObject* object, const Visit& visit, int depth = 0) {
  if (depth > 3 || !is_sequence(object)) return visit(object);
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i)
    for_each_leaf(PySequence_Fast_GET_ITEM(object, i), visit, depth + 1);
}

class CallArguments {
 public:
  // `kwargs` may be null. Instances of the `constant_types` never change. The caller keeps the arguments
  // alive.
  CallArguments(const py::tuple& constant_types, py::handle deferred_type, PyObject* args, PyObject* kwargs)
      : constant_types_(constant_types), args_(args), kwargs_(kwargs) {
    const auto see = [&](PyObject* leaf) {
      if (!is_plain_tensor(leaf)) {
        has_deferred = has_deferred || has_type(leaf, deferred_type);
        are_plain = are_plain && is_constant(leaf);
      } else if (!std::count(tensors.begin(), tensors.end(), leaf)) {
        tensors.push_back(leaf);
      }
    };
    for_each_leaf(args, see);
    PyObject *name, *value;
    for (Py_ssize_t at = 0; kwargs && PyDict_Next(kwargs, &at, &name, &value);) for_each_leaf(value, see);
  }

  // Whether a keyword is given, and is neither None nor False.
  bool has(const py::str& keyword) const {
    PyObject* const value = kwargs_ ? PyDict_GetItem(kwargs_, keyword.ptr()) : nullptr;
    return value && value != Py_None && value != Py_False;
  }

  // The positional arguments and the others, with each tensor replaced by `stand_in(tensor)`.
  template <class StandIn>
  std::pair<py::object, py::object> without_tensors(const StandIn& stand_in) const {
    py::dict named;
    PyObject *name, *value;
    for (Py_ssize_t at = 0; kwargs_ && PyDict_Next(kwargs_, &at, &name, &value);)
      named[name] = copy(value, stand_in);
    return {copy(args_, stand_in), named};
  }

  std::vector<PyObject*> tensors;  // each once
  bool are_plain = true;           // every argument is a plain tensor or a constant
  bool has_deferred = false;

 private:
  bool is_constant(PyObject* object) const {
    if (PySlice_Check(object)) {
      const auto* slice = reinterpret_cast<PySliceObject*>(object);
      return is_constant(slice->start) && is_constant(slice->stop) && is_constant(slice->step);
    }
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(constant_types_.ptr()); ++i) {
      if (reinterpret_cast<PyObject*>(Py_TYPE(object)) == PyTuple_GET_ITEM(constant_types_.ptr(), i))
        return true;
    }
    return PyFloat_Check(object);
  }

  template <class StandIn>
  py::object copy(PyObject* object, const StandIn& stand_in) const {
    if (is_plain_tensor(object)) return stand_in(object);
    if (!is_sequence(object)) return py::reinterpret_borrow<py::object>(object);
    py::list items(PySequence_Fast_GET_SIZE(object));
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i)
      PyList_SET_ITEM(items.ptr(), i, copy(PySequence_Fast_GET_ITEM(object, i), stand_in).release().ptr());
    return PyList_CheckExact(object) ? py::object(items) : py::tuple(items);
  }

  const py::tuple& constant_types_;
  PyObject *args_, *kwargs_;
};

}  // namespace stepkit::torch
