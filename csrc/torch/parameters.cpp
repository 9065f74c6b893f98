// Walks a model's parameters for stepkit.torch, where a Python loop would cost more than the kernels do.
#include "python/call.h"

namespace stepkit::torch {
namespace {

using namespace python;

// A set of objects by identity, in one allocation.
class Seen {
 public:
  explicit Seen(size_t most) : slots_(most + most / 2 + 1) {}

  bool add(PyObject* object) {
    const uint64_t hash = reinterpret_cast<uintptr_t>(object) * 0x9e3779b97f4a7c15 >> 32;
    for (size_t i = hash * slots_.size() >> 32;; i = i + 1 == slots_.size() ? 0 : i + 1) {
      if (slots_[i] == object) return false;
      if (slots_[i]) continue;
      slots_[i] = object;
      return true;
    }
  }

 private:
  std::vector<PyObject*> slots_;
};

// Each tensor once, in order; with `trainable`, only those that require a gradient.
py::list distinct(const char* caller, const py::object& list, const py::type& tensor_type, bool trainable) {
  python::Call call(caller);
  const Arrays parameters = call.list(list, "parameters");
  static const py::handle requires_grad = PyUnicode_InternFromString("requires_grad");
  Seen seen(parameters.size);
  py::list result;
  for (size_t i = 0; i < parameters.size; ++i) {
    PyObject* parameter = parameters[i].ptr();
    if (!PyObject_TypeCheck(parameter, reinterpret_cast<PyTypeObject*>(tensor_type.ptr()))) {
      call.fail<TypeError>(parameters.place(i), " is of type ", Py_TYPE(parameter)->tp_name,
                           "; expected a tensor");
    }
    if (!seen.add(parameter) || (trainable && py::getattr(parameter, requires_grad).ptr() != Py_True))
      continue;
    result.append(parameters[i]);
  }
  return result;
}

py::tuple gradients(const py::list& list) {
  const py::tuple parameters(list);
  static const py::handle grad = PyUnicode_InternFromString("grad");
  py::tuple result(parameters.size());
  for (size_t i = 0; i < parameters.size(); ++i) {
    prefetch_after(PySequence_Fast_ITEMS(parameters.ptr()), i, parameters.size());
    result[i] = py::getattr(PyTuple_GET_ITEM(parameters.ptr(), i), grad);
  }
  return result;
}

}  // namespace

void bind_parameters(py::module_& module) {
  module.def("distinct", distinct, "caller"_a, "parameters"_a, "tensor_type"_a, "trainable"_a);
  module.def("gradients", gradients, "parameters"_a);
}

}  // namespace stepkit::torch
