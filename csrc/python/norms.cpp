// sqnorm, norm and clip_.
#include "cuda/kernels.h"
#include "python/bindings.h"
#include "python/inexact.h"

namespace stepkit::python {
namespace {

py::object norm_on_gpu(Call& call, const Batch& batch, const Norm& norm, bool clips) {
  const py::tuple both = call.like_first("result_and_workspace", sizeof(cuda::Workspace) / sizeof(double));
  const Address result = call.read(both[0], {"the result"}, kMagnitudes).data;
  const Address workspace = call.read(both[1], {"the workspace"}, kMagnitudes).data;
  call.run(batch, [&](const dispatch::Queues& queues) {
    cuda::norm(batch, norm, workspace, result, queues[0]);
    const Address factor = workspace + offsetof(cuda::Workspace, clip_factor);
    if (clips) cuda::transform(batch, {Transform::kScale, 1, factor, DType::kFloat64}, queues[0]);
  });
  return both[0];
}

// Returns the result, which is None without arrays, and whether any array is float64.
py::tuple reduce(Call& call, const Arrays& arrays, const Norm& norm, bool clips) {
  const Batch batch = read_in_place(call, arrays, clips ? kWrite : kMagnitudes, true);
  if (call.first_array().is_none()) return py::make_tuple(py::none(), false);
  if (clips) call.check_targets(batch, arrays);

  py::object result;
  if (call.sole_queued_device()) {
    result = norm_on_gpu(call, batch, norm, clips);
  } else {
    double value = 0;
    call.run(batch, [&](const dispatch::Queues& queues) {
      value = dispatch::norm(batch, norm, queues);
      const double factor = norm.clip_factor(value);
      if (clips && factor != 1) dispatch::transform(batch, {Transform::kScale, factor}, queues);
    });
    result = call.like_first("scalar", value);
  }
  // Whether or not anything changed: on a GPU the host cannot know, and the CPU behaves the same.
  if (clips) call.mark_written(arrays.entries);
  return py::make_tuple(result, batch.has_double());
}

double read_order(const Call& call, py::handle value) {
  const double order = call.number(value, "ord");
  if (!(order > 0)) call.fail<ValueError>("ord is ", order, "; expected a number above 0, or inf");
  return order;
}

py::tuple sqnorm(const py::object& arrays) {
  Call call("sqnorm");
  return reduce(call, call.list(arrays, "arrays"), {2, true}, false);
}

py::tuple norm(const char* caller, const char* argument, const py::object& arrays, const py::object& order) {
  Call call(caller);
  const Norm norm{read_order(call, order)};
  return reduce(call, call.list(arrays, argument), norm, false);
}

py::tuple clip(const char* caller, const char* argument, const py::object& arrays, const py::object& max_norm,
               const py::object& order) {
  Call call(caller);
  const Norm norm{read_order(call, order), false, read_limit(call, max_norm, "max_norm")};
  return reduce(call, call.list(arrays, argument), norm, true);
}

}  // namespace

void bind_norms(py::module_& module) {
  using namespace py::literals;
  module.def("sqnorm", sqnorm, "arrays"_a);
  module.def("norm", norm, "caller"_a, "argument"_a, "arrays"_a, "order"_a);
  module.def("clip", clip, "caller"_a, "argument"_a, "arrays"_a, "max_norm"_a, "order"_a);
}

}  // namespace stepkit::python
