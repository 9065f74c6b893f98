// The one source of step events. Patches of PyTorch (see stepkit.torch._compat) call in here, and every
// subscriber is told: the layer profilers, and the budgets' steps.
#pragma once

#include <optional>

#include "python/callable.h"
#include "python/signals.h"

namespace stepkit::torch {

using namespace python;

// Parts of PyTorch, as stepkit.torch._compat.private names them.
struct Api {
  py::object tensor_type, module_type, next_node_number, graph_task_id, set_eval_frame, module_call_code,
      queue_callback, hook_carrier, backward_conditions, has_modes, without_modes;
  py::object node_number_name, tensor_hooks_name, take_hooks_name, call_name, compiled_call_name,
      checkpoint_name, version_name, base_name, parameter_type;
  py::object installed_patches;
};
// Set before the first patch or budget is made.
const Api& api();

// Keeps torch.compile from tracing the Python that a hook runs.
class OutsideCompiler {
 public:
  OutsideCompiler() : before_(invoke(api().set_eval_frame, py::none())) {}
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
    static const py::handle enter = interned("__enter__").release();
    if (guard_) call_method(guard_, enter);
  }
  Entered(const Entered&) = delete;
  ~Entered() {
    if (!guard_) return;
    const py::error_scope keep_error;
    static PyObject* const exit = PyUnicode_InternFromString("__exit__");
    Py_XDECREF(PyObject_CallMethodObjArgs(guard_.ptr(), exit, Py_None, Py_None, Py_None, nullptr));
  }

 private:
  py::object guard_;
};

// Calls a native function of PyTorch's when the scope is left, even after Ctrl-C.
class Undo {
 public:
  explicit Undo(py::object function, py::object argument = {})
      : function_(std::move(function)), argument_(std::move(argument)) {}
  Undo(const Undo&) = delete;
  ~Undo() {
    const py::error_scope keep_error;
    Py_XDECREF(PyObject_CallFunctionObjArgs(function_.ptr(), argument_.ptr(), nullptr));
  }

 private:
  py::object function_, argument_;
};

// A block whose beginning and end are Python code, which Ctrl-C must not cut short.
struct PythonBlock {
  template <class... Details>
  explicit PythonBlock(const py::object& make, const Details&... details) : entered(make(details...)) {}
  DeferredSignals deferred;
  Entered entered;
};

// Hides a hook's own PyTorch calls from torch function modes, such as the tape's.
struct OutsideModes : Entered {
  OutsideModes() : Entered(holds(api().has_modes) ? api().without_modes() : py::object()) {}
};

// Runs the later subscribers and then PyTorch's own work. Returns null, with a Python error set, on failure.
using Proceed = std::function<py::object()>;

class Subscriber {
 public:
  virtual ~Subscriber() = default;
  virtual void set_subscribed(bool) {}
  // `module_call` and `backward` wrap PyTorch's work: each calls `proceed` once, and returns its result.
  virtual py::object module_call(py::handle /*module*/, const Arguments&, const Proceed& proceed) {
    return proceed();
  }
  // The arguments are those of autograd's engine: outputs, their gradients, whether to keep the graph, and
  // whether to create one.
  virtual py::object backward(const Arguments&, const Proceed& proceed) { return proceed(); }
  // A checkpoint that is not reentrant is being made. Returns the function that it is to recompute with.
  virtual py::object checkpoint(py::object recompute) { return recompute; }
  // The module's own parameters are about to go into a state_dict.
  virtual void state_dict(py::handle /*module*/) {}
};

// For a subscriber that has hooks before and after the work. `end(result)` is called whatever has failed,
// with a null result then. If `end` raises, it is called again with signals deferred, so it must be safe to
// repeat. An error from `begin` or the work takes priority over an error from `end`, unless `end`'s is an
// interrupt such as Ctrl-C.
template <class Begin, class End>
py::object around(const Begin& begin, const Proceed& proceed, const End& end) {
  const auto attempt = [](const auto& hook) {
    return stolen(with_python_errors([&] { return hook(), none(); }));
  };
  const py::object result = attempt(begin) ? proceed() : py::object();
  std::optional<py::error_already_set> failure;
  if (!result) failure.emplace();
  if (!attempt([&] { end(result); })) {
    {
      const DeferredSignals deferred;
      const py::error_scope keep_error;
      if (!attempt([&] { end(py::object()); })) PyErr_Clear();
    }
    if (!(failure && PyErr_ExceptionMatches(PyExc_Exception))) return {};
  }
  if (failure) failure->restore();
  return result;
}

// What `module.compile()` stored, or None.
py::object own_compiled_call(py::handle module);

}  // namespace stepkit::torch
