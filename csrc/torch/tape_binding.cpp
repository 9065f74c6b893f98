// What Python sees of the tape, its values and its recipes.
#include <pybind11/stl.h>

#include "torch/state.h"
#include "torch/tape.h"

namespace stepkit::torch {

void bind_tape(py::module_& module) {
  py::class_<Value, ValueRef>(module, "Value", py::module_local())
      .def_readwrite("is_watched", &Value::is_watched)
      // The id of the value's buffer, or None unless autograd has saved it.
      .def_property_readonly("buffer", [](const Value& self) {
        const HandleRef handle = self.is_saved ? self.handle.lock() : nullptr;
        return handle ? std::optional(handle->slot.id) : std::nullopt;
      });
  py::class_<Recipe, std::shared_ptr<Recipe>>(module, "Recipe", py::module_local())
      .def_readonly("function", &Recipe::function)
      .def_readonly("args", &Recipe::args)
      .def_readonly("kwargs", &Recipe::kwargs)
      .def_readonly("settings", &Recipe::settings)
      .def_readonly("generator_state", &Recipe::generator_state)
      .def_readonly("is_in_place", &Recipe::is_in_place)
      .def_readonly("has_gradients", &Recipe::has_gradients)
      .def("layouts",
           [](const Recipe& self) {
             py::list all;
             for (const Recipe::Input& input : self.inputs) all.append(input.layout);
             return all;
           })
      .def("outputs", [](const Recipe& self) {
        std::vector<std::tuple<std::optional<ValueRef>, int, Bytes>> all;
        for (const Recipe::Output& p : self.outputs) all.emplace_back(p.value.lock(), p.position, p.bytes);
        return all;
      });
  py::class_<Tape, std::shared_ptr<Tape>>(module, "Tape", py::module_local())
      .def(py::init([](const State& state, py::object owner, const py::object& parts) {
             return std::make_shared<Tape>(state.storages(), std::move(owner), parts);
           }),
           "state"_a, "owner"_a, "parts"_a)
      .def("recorder",
           [](const std::shared_ptr<Tape>& self) {
             return callable([self](const Arguments& given) {
               if (given.positional != 3 || !PyTuple_Check(given.values[1]))
                 throw py::type_error("expected a function, a tuple, and a dict or None");
               PyObject* const kwargs = PyDict_Check(given.values[2]) ? given.values[2] : nullptr;
               return self->record(given.values[0], given.values[1], kwargs);
             });
           })
      .def(
          "try_out",
          [](Tape& self, const Recipe& recipe, const std::vector<py::object>& inputs,
             const py::object& on_save, const py::object& mode) {
            return self.replayer.try_out(
                recipe, inputs, [&](int place, py::handle saved) { on_save(place, saved); }, mode);
          },
          "recipe"_a, "inputs"_a, "on_save"_a, "mode"_a)
      .def_readwrite("is_logging", &Tape::is_logging)
      .def_readwrite("may_log_early", &Tape::may_log_early)
      .def_readwrite("has_deferred", &Tape::has_deferred)
      .def_readonly("is_trying", &Tape::is_trying)
      .def_property_readonly("is_on", &Tape::is_on)
      .def_property_readonly("is_early", &Tape::is_early)
      .def("has_recipes", &Tape::has_recipes)
      .def("begin", &Tape::begin)
      .def("end", &Tape::end)
      .def("before_write", &Tape::before_write, "tensors"_a)
      .def("taint", &Tape::taint, "value"_a)
      .def("distrust_suspects", &Tape::distrust_suspects)
      .def("settle_at_end", &Tape::settle_at_end)
      .def("settle", &Tape::settle);
}

}  // namespace stepkit::torch
