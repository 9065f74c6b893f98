// One LayerProfiler's share of the hooks into PyTorch, which all of them have in common.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "python/callable.h"
#include "python/profiler.h"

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

// PyTorch's private parts, as stepkit.torch._private names them.
struct TorchCalls {
  py::object tensor_type, next_node_number, graph_task_id, set_eval_frame, module_call_code, queue_callback;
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

}  // namespace stepkit::python
