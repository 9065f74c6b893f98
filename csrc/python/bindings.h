// Each area of the module adds its own names.
#pragma once

#include <pybind11/pybind11.h>

namespace stepkit::python {

void bind_frameworks(pybind11::module_& module);
void bind_norms(pybind11::module_& module);
void bind_updates(pybind11::module_& module);
void bind_packing(pybind11::module_& module);
void bind_parameters(pybind11::module_& module);
void bind_collectives(pybind11::module_& module);
void bind_exchange_row(pybind11::module_& module);
void bind_devices(pybind11::module_& module);
void bind_signals(pybind11::module_& module);
void bind_timing(pybind11::module_& module);
void bind_profiler(pybind11::module_& module);
void bind_layer_hooks(pybind11::module_& module);
void bind_backward_hooks(pybind11::module_& module);
void bind_planning(pybind11::module_& module);
void bind_swapping(pybind11::module_& module);

}  // namespace stepkit::python
