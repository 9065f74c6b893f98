// The one source of step events. Patches of PyTorch (see stepkit.torch._compat) call in here, and every
// subscriber is told: the layer profilers, and the schedulers that swap weights.
#pragma once

#include "python/callable.h"

namespace stepkit::torch {

using namespace python;

// Parts of PyTorch, as stepkit.torch._compat.private names them.
struct Api {
  py::object tensor_type, module_type, next_node_number, graph_task_id, set_eval_frame, module_call_code,
      queue_callback, hook_carrier, backward_conditions, has_modes, without_modes;
  py::object node_number_name, tensor_hooks_name, take_hooks_name, call_name, compiled_call_name,
      checkpoint_name;
  py::object installed_patches;
};
// Set before the first patch is made.
const Api& api();

// Keeps torch.compile from tracing the Python that a hook runs.
class OutsideCompiler {
 public:
  OutsideCompiler() : before_(api().set_eval_frame(py::none())) {}
  OutsideCompiler(const OutsideCompiler&) = delete;
  ~OutsideCompiler() {
    const py::error_scope keep_error;
    Py_XDECREF(PyObject_CallOneArg(api().set_eval_frame.ptr(), before_.ptr()));
  }

 private:
  py::object before_;
};

// A `with` block on one of PyTorch's guards. Being native, it is left even after Ctrl-C.
class Entered {
 public:
  // Does nothing if the guard is null.
  explicit Entered(py::object guard) : guard_(std::move(guard)) {
    if (guard_) guard_.attr("__enter__")();
  }
  Entered(const Entered&) = delete;
  ~Entered() {
    if (!guard_) return;
    const py::error_scope keep_error;
    Py_XDECREF(PyObject_CallMethod(guard_.ptr(), "__exit__", "OOO", Py_None, Py_None, Py_None));
  }

 private:
  py::object guard_;
};

// Runs the later subscribers and then PyTorch's own work. Returns null, with a Python error set, on failure.
using Proceed = std::function<py::object()>;

class Subscriber {
 public:
  virtual ~Subscriber() = default;
  virtual void set_subscribed(bool) {}
  // These two surround the work: each calls `proceed` once, and returns its result.
  virtual py::object module_call(py::handle /*module*/, const Arguments&, const Proceed& proceed) {
    return proceed();
  }
  // The arguments are those of autograd's engine: outputs, their gradients, and whether to keep the graph.
  virtual py::object backward(const Arguments&, const Proceed& proceed) { return proceed(); }
  // A checkpoint that is not reentrant is being made. Returns the function that it is to recompute with.
  virtual py::object checkpoint(py::object recompute) { return recompute; }
  // The module's own parameters are about to go into a state_dict.
  virtual void state_dict(py::handle /*module*/) {}
};

// What `module.compile()` stored, or None.
py::object own_compiled_call(py::handle module);

}  // namespace stepkit::torch
