#include "python/bindings.h"

PYBIND11_MODULE(_core, module) {
  using namespace stepkit::python;
  module.doc() = "stepkit's native code. Nothing here is public.";
  bind_frameworks(module);
  bind_norms(module);
  bind_updates(module);
  bind_packing(module);
  bind_parameters(module);
  bind_collectives(module);
  bind_exchange_row(module);
  bind_devices(module);
  bind_signals(module);
  bind_timing(module);
  bind_profiler(module);
  bind_layer_hooks(module);
  bind_backward_hooks(module);
  bind_planning(module);
  bind_swapping(module);
}
