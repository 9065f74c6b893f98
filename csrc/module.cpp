#include "python/bindings.h"

PYBIND11_MODULE(_core, module) {
  using namespace stepkit::python;
  using namespace stepkit::torch;
  module.doc() = "stepkit's native code. Nothing here is public.";
  for (stepkit::Binder* bind :
       {bind_frameworks, bind_kernels, bind_devices, bind_signals, bind_timing, bind_profiler, bind_planning,
        bind_allocator, bind_numpy_allocator, bind_tensor_allocator, bind_swapper, bind_parameters,
        bind_events, bind_layer_timer, bind_state, bind_tape, bind_step, bind_saved_tensors})
    bind(module);
}
