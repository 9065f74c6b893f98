// Each area of the module adds its own names.
#pragma once

#include <pybind11/pybind11.h>

namespace stepkit {
namespace py = pybind11;
using namespace py::literals;
using Binder = void(py::module_& module);
namespace python {
Binder bind_frameworks, bind_kernels, bind_devices, bind_signals, bind_timing, bind_profiler, bind_planning,
    bind_swapper, bind_allocator, bind_numpy_allocator;
}
namespace torch {
Binder bind_parameters, bind_events, bind_layer_timer, bind_state, bind_tape, bind_step, bind_saved_tensors,
    bind_tensor_allocator;
}
}  // namespace stepkit
