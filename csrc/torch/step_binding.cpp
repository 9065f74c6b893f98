// What Python sees of the step.
#include "torch/step.h"

namespace stepkit::torch {

void bind_step(py::module_& module) {
  py::class_<KeptView, std::shared_ptr<KeptView>>(module, "KeptView", py::module_local())
      .def("is_orphaned", &KeptView::is_orphaned);
  py::class_<Step, Subscriber, std::shared_ptr<Step>>(module, "Step", py::module_local())
      .def(py::init([](const std::shared_ptr<State>& state, std::optional<std::shared_ptr<Tape>> tape,
                       const py::object& parts) {
             return std::make_shared<Step>(state, tape.value_or(nullptr), parts);
           }),
           "state"_a, "tape"_a, "parts"_a)
      .def("begin", &Step::begin, "accounting"_a, "weights"_a, "recomputer"_a)
      .def("finish", &Step::finish, "succeeded"_a)
      .def("end", &Step::end)
      .def("save_unhooked", &Step::save_unhooked, "tensors"_a)
      .def("restore", &Step::restore, "view"_a, "layer"_a)
      // For a torch function mode: returns a function that calls `record(function, args, kwargs)`.
      .def(
          "noting_results",
          [](const std::shared_ptr<Step>& self, const py::object& record) {
            return callable([step = std::weak_ptr(self), record](const Arguments& given) {
              const auto run = [&] { return given.pass_to(record); };
              const std::shared_ptr<Step> alive = step.lock();
              if (!alive || given.positional != 3 || !PyTuple_Check(given.values[1])) return run();
              return alive->temporaries.around_call(given.values[0], given.values[1], run);
            });
          },
          "record"_a)
      .def(
          "enter_node", [](Step& self, py::handle node) { self.temporaries.enter_node(node, 0); }, "node"_a)
      .def("fetch", &Step::fetch, "weights"_a)
      .def("note_new_data", &Step::note_new_data, "tensor"_a)
      .def("layer", &Step::layer)
      .def_readwrite("graph_reader", &Step::graph_reader)
      .def("running_module", &Step::running_module)
      .def_readonly("backward_passes", &Step::backward_passes)
      .def("is_here", &Step::is_here)
      .def("is_in_forward", &Step::is_in_forward)
      .def("hides_calls", &Step::hides_calls)
      .def("place", &Step::place, "op_has_ended"_a)
      .def("saved_by_layer", &Step::saved_by_layer)
      .def("foreign_tensors_on", &Step::foreign_tensors_on, "storage"_a)
      .def_readwrite("smallest_noted", &Step::smallest_noted)
      .def_readonly("saw_own_device", &Step::saw_own_device)
      .def_readonly("other_device", &Step::other_device);
}

}  // namespace stepkit::torch
