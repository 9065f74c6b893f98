// The layer profiler's subscriber: it turns step events into the times of numbered layers.
#include <pybind11/stl.h>

#include "torch/timed_backward.h"

namespace stepkit::torch {
namespace {

// For each tensor in turn: its rank, and then its sizes.
using Shapes = std::vector<int64_t>;

// Looks for tensors in lists and dicts, down to `nesting` levels.
void add_shapes(Shapes& shapes, py::handle value, int nesting) {
  constexpr size_t kMostSizes = 64;
  static PyObject* const shape_name = PyUnicode_InternFromString("shape");
  if (shapes.size() > kMostSizes) return;
  if (PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(api().tensor_type.ptr()))) {
    const py::object shape = stolen(PyObject_GetAttr(value.ptr(), shape_name));
    if (!shape && !PyErr_ExceptionMatches(PyExc_Exception)) throw py::error_already_set();
    if (!shape || !PyTuple_Check(shape.ptr())) return PyErr_Clear();  // a nested tensor has none
    shapes.push_back(PyTuple_GET_SIZE(shape.ptr()));
    for (const py::handle size : py::reinterpret_borrow<py::tuple>(shape))
      shapes.push_back(PyLong_Check(size.ptr()) ? PyLong_AsLongLong(size.ptr()) : -1);
    return;
  }
  const bool is_dict = PyDict_Check(value.ptr());
  if (nesting == 0 || !(is_dict || PyTuple_Check(value.ptr()) || PyList_Check(value.ptr()))) return;
  const py::object items =
      is_dict ? checked(PyDict_Values(value.ptr())) : py::reinterpret_borrow<py::object>(value);
  for (Py_ssize_t i = 0; i < std::min<Py_ssize_t>(PySequence_Fast_GET_SIZE(items.ptr()), kMostSizes); ++i)
    add_shapes(shapes, py::reinterpret_borrow<py::object>(PySequence_Fast_GET_ITEM(items.ptr(), i)),
               nesting - 1);
}

class LayerTimer : public Subscriber, public std::enable_shared_from_this<LayerTimer> {
 public:
  static constexpr int kUntimed = -1;
  explicit LayerTimer(std::shared_ptr<Profiler> profiler) : profiler_(std::move(profiler)) {}

  // Called with a module at its first call, unless it has been added, and when it turns out to be compiled.
  py::object on_new_module = py::none();
  // Called with the number of each outermost layer, before its forward.
  py::object before_forward = py::none();

  // Gives the phase of an outermost call, once the program is known to train: see `trains`.
  py::object phase_of_call = py::none();
  // Whether the program trains. If not, as when it serves a model, calls without gradients count as forward.
  bool trains = false;

  // Nothing inside a compiled layer is timed.
  void add(py::handle module, int layer, bool compiled) {
    if (layer != kUntimed) layers_[layer].compiled = compiled;
    if (!modules_.count(module.ptr())) {
      modules_.try_emplace(module.ptr(),
                           Module{{module, [this, module] { modules_.erase(module.ptr()); }}, layer});
    }
    modules_.at(module.ptr()).layer = layer;
  }

  std::vector<Shapes> input_shapes(int layer) {
    std::vector<Shapes> each;
    const Shapes& all = layers_[layer].input_shapes;
    for (auto rank = all.begin(); rank != all.end(); rank += *rank + 1)
      each.emplace_back(rank + 1, rank + 1 + *rank);
    return each;
  }

  std::string last_phase() const { return profiler_->layers.phases().last_phase(); }

  // First ends the phase of an optimizer step that raised, which is still open.
  void begin_optimizer() {
    end_optimizer(false);
    if (enabled()) optimizer_phase_ = profiler_->layers.phases().begin("optimizer", profiler_->now());
  }

  void end_optimizer(bool ends_step) {
    if (!optimizer_phase_ && !ends_step) return;
    timing::Phases& phases = profiler_->layers.phases();
    const timing::StampRef at = profiler_->now();
    if (const timing::CallRef phase = std::exchange(optimizer_phase_, nullptr)) phases.end(phase, at);
    if (ends_step) phases.step(at);
  }

  // Wraps the optimizer's closure, whose time belongs to other phases.
  py::object outside_optimizer(const py::object& closure) {
    return callable([this, kept = shared_from_this(), closure](const Arguments& arguments) {
      timing::Phases& phases = profiler_->layers.phases();
      const timing::CallRef phase = std::exchange(optimizer_phase_, nullptr);
      if (phase) phases.end(phase, profiler_->now(), false);
      py::object result = stolen(arguments.pass_to(closure));
      if (phase && result) {
        end_optimizer(false);
        optimizer_phase_ = phases.begin("optimizer", profiler_->now(), phase);
      }
      return result.release().ptr();
    });
  }

 private:
  struct Module {
    WeakRef life;  // removes the entry before the address can be reused
    int layer;
  };
  struct Layer {
    bool compiled = false;
    Shapes input_shapes;
    int64_t shapes_step = -1;
  };

  bool enabled() const { return profiler_->recorder.enabled(); }

  void set_subscribed(bool subscribed) override {
    if (!subscribed) {
      modules_.clear();
      on_new_module = before_forward = py::none();
      end_optimizer(false);
    }
    profiler_->set_times_layers(subscribed);
  }

  void introduce(py::handle module) {
    const OutsideCompiler untraced;
    if (const py::object told = on_new_module; !told.is_none())
      told(module, profiler_->layers.current_layer() >= 0);
  }

  int layer_of(py::handle module) {
    if (const auto found = modules_.find(module.ptr()); found != modules_.end()) return found->second.layer;
    add(module, kUntimed, false);
    introduce(module);
    const auto found = modules_.find(module.ptr());
    return found != modules_.end() && enabled() ? found->second.layer : kUntimed;
  }

  py::object module_call(py::handle module, const Arguments& inputs, const Proceed& proceed) override {
    if (!enabled()) return proceed();
    const int outer = profiler_->layers.current_layer();
    const int number = outer >= 0 && layers_[outer].compiled ? kUntimed : layer_of(module);
    if (number == kUntimed) return proceed();
    Layer& layer = layers_[number];
    if (!own_compiled_call(module).is_none() && !std::exchange(layer.compiled, true)) introduce(module);
    const timing::BackwardPassRef pass = running_pass(*profiler_);
    if (const py::object told = before_forward; !told.is_none() && !pass && outer < 0) {
      const OutsideCompiler untraced;
      told(number);
    }
    if (const int64_t step = profiler_->recorder.steps_seen();
        std::exchange(layer.shapes_step, step) != step) {
      Shapes shapes = std::move(layer.input_shapes);
      shapes.clear();
      for (size_t i = 0; i < inputs.size(); ++i) add_shapes(shapes, inputs.values[i], 2);
      layer.input_shapes = std::move(shapes);
    }
    std::string phase;
    if (outer < 0) {
      const OutsideCompiler untraced;
      phase = trains && !pass ? phase_of_call().cast<std::string>() : "forward";
    }
    profiler_->layers.enter(number, next_node(), pass, phase);
    py::object result = proceed();
    const py::error_scope keep_error;
    profiler_->layers.leave(next_node());
    return result;
  }

  py::object backward(const Arguments& arguments, const Proceed& proceed) override {
    std::optional<TimedBackward> timed;
    py::object result = stolen(with_python_errors([&] {
      const OutsideCompiler untraced;
      if (const auto pass = running_pass(*profiler_)) profiler_->layers.end_checkpoint(*pass);
      // A backward pass inside a layer's forward is part of that layer.
      if (!enabled() || profiler_->layers.current_layer() >= 0) return none();
      trains = true;
      timed.emplace(profiler_);
      const auto [takes_hooks, distributed] = api().backward_conditions().cast<std::pair<bool, bool>>();
      const bool frees_graph = arguments.positional > 2 && arguments.values[2] == Py_False;
      if (takes_hooks) timed->hook(Graph(arguments.first()), distributed, frees_graph);
      return none();
    }));
    if (result) result = proceed();
    const py::error_scope keep_error;
    const OutsideCompiler untraced;
    if (timed) timed->end();
    return result;
  }

  py::object checkpoint(py::object recompute) override {
    const timing::ForwardCallRef owner = profiler_->layers.current_forward();
    return callable([profiler = profiler_, owner, recompute](const Arguments& arguments) {
      const timing::BackwardPassRef pass = running_pass(*profiler);
      const bool is_timed = pass && profiler->layers.begin_checkpoint(pass, owner, next_node());
      py::object result = stolen(arguments.pass_to(recompute));
      const py::error_scope keep_error;
      if (is_timed) profiler->layers.end_checkpoint(*pass);
      return result.release().ptr();
    });
  }

  std::shared_ptr<Profiler> profiler_;
  std::unordered_map<PyObject*, Module> modules_;
  std::unordered_map<int, Layer> layers_;
  timing::CallRef optimizer_phase_;
};

}  // namespace

void bind_layer_timer(py::module_& module) {
  py::class_<LayerTimer, Subscriber, std::shared_ptr<LayerTimer>>(module, "LayerTimer", py::module_local())
      .def(py::init<std::shared_ptr<Profiler>>(), "recording"_a)
      .def_readwrite("on_new_module", &LayerTimer::on_new_module)
      .def_readwrite("before_forward", &LayerTimer::before_forward)
      .def_readwrite("phase_of_call", &LayerTimer::phase_of_call)
      .def_readwrite("trains", &LayerTimer::trains)
      .def("add", &LayerTimer::add, "module"_a, "layer"_a, "compiled"_a)
      .def("input_shapes", &LayerTimer::input_shapes, "layer"_a)
      .def("outside_optimizer", &LayerTimer::outside_optimizer, "closure"_a)
      .def("begin_optimizer", &LayerTimer::begin_optimizer)
      .def("end_optimizer", &LayerTimer::end_optimizer, "ends_step"_a)
      .def_property_readonly("last_phase", &LayerTimer::last_phase);
}

}  // namespace stepkit::torch
