// One LayerProfiler's share of the hooks into PyTorch, which all of them have in common.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "python/callable.h"
#include "python/profiler.h"
#include "python/signals.h"

namespace stepkit::python {

// Of each tensor, its rank and then its sizes.
using Shapes = std::vector<int64_t>;

struct Watch {
  struct Layer {
    bool opaque = false;  // compiled, so nothing inside it is timed
    Shapes input_shapes{};
    int64_t shapes_step = -1;
  };

  std::shared_ptr<Profiler> profiler;
  py::object meet{};  // told of each module that it does not know, when that is first called
  py::object before_forward = py::none();  // told the number of each outermost layer that is called
  std::vector<Layer> layers{};
  timing::CallRef optimizer_phase{};

  bool enabled() const { return profiler->recorder.enabled(); }
};
using WatchRef = std::shared_ptr<Watch>;

// Leaked, like everything here that holds Python objects: at exit the interpreter is gone.
inline std::vector<WatchRef>& active_watches() {
  static auto& watches = *new std::vector<WatchRef>;
  return watches;
}

// Python objects that are told of every module's call and every backward pass, each of which has a number.
// `enter(number, module)` and `begin_backward(number, outputs)` return whether to be told of the end too, by
// `leave()` and `end_backward()`. If any of these raises, `abandon(number)` follows, with signals deferred.
inline std::vector<py::object>& listeners() {
  static auto& all = *new std::vector<py::object>;
  return all;
}

// PyTorch's private parts, as stepkit.torch._private names them.
struct TorchCalls {
  py::object tensor_type, next_node_number, graph_task_id, set_eval_frame, module_call_code, queue_callback,
      hook_carrier;
  py::object node_number_name, tensor_hooks_name, take_hooks_name, call_name, compiled_call_name;
};
inline TorchCalls& torch_calls() {
  static auto& calls = *new TorchCalls;
  return calls;
}

inline uint64_t next_node() {
  return checked(PyObject_CallNoArgs(torch_calls().next_node_number.ptr())).cast<uint64_t>();
}
inline bool in_backward() { return torch_calls().graph_task_id().cast<int>() >= 0; }

// Keeps torch.compile from tracing the Python that a hook runs.
class OutsideCompiler {
 public:
  OutsideCompiler() : before_(torch_calls().set_eval_frame(py::none())) {}
  OutsideCompiler(const OutsideCompiler&) = delete;
  ~OutsideCompiler() {
    const py::error_scope keep_error;
    Py_XDECREF(PyObject_CallOneArg(torch_calls().set_eval_frame.ptr(), before_.ptr()));
  }

 private:
  py::object before_;
};

// Calls a listener's method. Returns null, with a Python error set, if that raised.
template <class... Details>
py::object tell(const py::object& listener, const char* method, size_t number, const Details&... details) {
  const OutsideCompiler untraced;
  const auto attempt = [&](const char* name, const auto&... arguments) {
    return py::reinterpret_steal<py::object>(
        with_python_errors([&] { return listener.attr(name)(arguments...).release().ptr(); }));
  };
  py::object result = attempt(method, details...);
  if (!result) {
    const DeferredSignals deferred;
    const py::error_scope keep_error;
    if (!attempt("abandon", number)) PyErr_Clear();
  }
  return result;
}

// `call` returns a new reference, or null with a Python error set. That error comes before any of `end`'s,
// except for an interrupt.
template <class Call>
PyObject* tell_listeners(const char* begin, const char* end, const Call& call, py::handle detail) {
  if (listeners().empty()) return call();
  static size_t count = 0;
  const size_t number = ++count;
  std::vector<py::object> told;
  auto result = py::reinterpret_steal<py::object>(with_python_errors([&]() -> PyObject* {
    for (const py::object& listener : std::vector(listeners())) {
      const py::object wants_end = tell(listener, begin, number, number, detail);
      if (!wants_end) return nullptr;
      if (wants_end.cast<bool>()) told.push_back(listener);
    }
    return call();
  }));
  if (told.empty()) return result.release().ptr();
  std::optional<py::error_already_set> failure;
  if (!result) failure.emplace();
  for (const py::object& listener : told) {
    if (tell(listener, end, number)) continue;
    const py::error_already_set later;
    if (!failure || !later.matches(PyExc_Exception)) failure = later;
  }
  if (!failure) return result.release().ptr();
  failure->restore();
  return nullptr;
}

}  // namespace stepkit::python
