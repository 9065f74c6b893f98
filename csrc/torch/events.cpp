#include "torch/events.h"

namespace stepkit::torch {
namespace {

enum class Event { kModuleCall, kBackward, kCheckpoint, kStateDict };
using Subscribers = std::vector<std::shared_ptr<Subscriber>>;

// Leaked, like everything that holds Python objects for good: at exit the interpreter is gone. The list is
// replaced and never changed, because any Python code that an event runs may subscribe.
Api& the_api = *new Api;
auto& subscribers = *new std::shared_ptr<const Subscribers>(std::make_shared<Subscribers>());
// The event that `reaches` is waiting for in this thread. It is cleared when the event comes.
thread_local std::optional<Event> awaited;

// Returns the subscribers to tell. An awaited event throws instead, so that `reaches` neither shows in a
// profile nor runs PyTorch's work.
std::shared_ptr<const Subscribers> announce(Event event) {
  if (awaited != event) return subscribers;
  awaited.reset();
  throw std::runtime_error("the patch was reached");
}

// Whether calling `trigger` leads to the event.
bool reaches(Event event, const py::object& trigger) {
  awaited = event;
  const py::object result = stolen(PyObject_CallNoArgs(trigger.ptr()));
  const bool reached = !std::exchange(awaited, std::nullopt);
  if (!result && !(reached && PyErr_ExceptionMatches(PyExc_Exception))) throw py::error_already_set();
  PyErr_Clear();
  return reached;
}

// Each subscriber surrounds the next, and the last surrounds `work`. A subscriber may change the list during
// the event, as `stepkit run` does by starting a step. New subscribers that come after it then get the event
// too.
template <class Tell, class Work>
py::object surround(const Subscribers& all, size_t first, const Tell& tell, const Work& work) {
  return stolen(with_python_errors([&] {
    if (first == all.size()) return work();
    const auto proceed = [&] {
      if (subscribers.get() == &all) return surround(all, first + 1, tell, work);
      const std::shared_ptr<const Subscribers> now = subscribers;
      const auto place = std::find(now->begin(), now->end(), all[first]);
      return place == now->end() ? surround(all, first + 1, tell, work)
                                 : surround(*now, static_cast<size_t>(place - now->begin()) + 1, tell, work);
    };
    return tell(*all[first], std::cref(proceed)).release().ptr();
  }));
}

// Whether another library has put its own attribute over our patch.
bool is_covered(py::handle owner, py::handle name) {
  return !api().installed_patches.contains(reinterpret_cast<uintptr_t>(py::getattr(owner, name).ptr()));
}

// The compiler, TorchScript and the like also read the property that `module_call_hook` serves, and must find
// nothing changed. So this looks for Module.__call__ in the calling frame, or in the next if another
// library's getter is in between.
bool is_about_to_be_called() {
  const auto is_module_call = [](PyFrameObject* frame) {
    return frame && stolen(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame))).is(api().module_call_code);
  };
  PyFrameObject* const frame = PyEval_GetFrame();
  if (is_module_call(frame)) return true;
  if (!frame || !is_covered(api().module_type, api().compiled_call_name)) return false;
  const py::object outer = stolen(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
  return is_module_call(reinterpret_cast<PyFrameObject*>(outer.ptr()));
}

// Module.__call__ goes through `self._compiled_call_impl` when that is not None, so a property of that name
// on the class reaches every call. Returns its getter. `found` is the getter that it replaces, or None.
py::object module_call_hook(const py::object& found) {
  const auto unpatched = [found](py::handle module) {
    return found.is_none() ? own_compiled_call(module) : found(module);
  };
  const py::object call = callable([unpatched](const Arguments& arguments) {
    const py::handle module = arguments.first();
    const Arguments inputs = arguments.without_first();
    const auto tell = [&](Subscriber& to, const Proceed& next) {
      return to.module_call(module, inputs, next);
    };
    const auto work = [&] {
      const py::object compiled = unpatched(module);
      return inputs.pass_to(compiled.is_none() ? module.attr(api().call_name) : compiled);
    };
    return surround(*announce(Event::kModuleCall), 0, tell, work).release().ptr();
  });
  return callable([unpatched, call](const Arguments& arguments) {
    const bool is_wanted = (!subscribers->empty() || awaited) && is_about_to_be_called();
    return is_wanted ? PyMethod_New(call.ptr(), arguments.first().ptr())
                     : unpatched(arguments.first()).release().ptr();
  });
}

// Returns a function that tells the subscribers, and calls `found`. It is native, or the compiler would trace
// it.
py::object hook(Event event, const py::object& found) {
  if (event == Event::kModuleCall) return module_call_hook(found);
  return callable([event, found](const Arguments& arguments) -> PyObject* {
    const std::shared_ptr<const Subscribers> all = announce(event);
    if (event == Event::kBackward) {
      const auto tell = [&](Subscriber& to, const Proceed& next) { return to.backward(arguments, next); };
      return surround(*all, 0, tell, [&] { return arguments.pass_to(found); }).release().ptr();
    }
    if (event == Event::kCheckpoint && arguments.positional > 1) {
      std::vector<PyObject*> values(arguments.values, arguments.values + arguments.size());
      auto recompute = py::reinterpret_borrow<py::object>(values[1]);
      for (const auto& to : *all) recompute = to->checkpoint(recompute);
      values[1] = recompute.ptr();
      return Arguments{values.data(), arguments.positional, arguments.names}.pass_to(found);
    }
    if (event == Event::kStateDict) {
      for (const auto& to : *all) to->state_dict(arguments.first());
    }
    return arguments.pass_to(found);
  });
}

// Passes events on to a Python object. `enter_module(module)` returns whether to be told of the call's end
// too, by `leave_module()` if it succeeds; no calls within it are passed on. `begin_backward()` has no end.
class PythonSubscriber : public Subscriber {
 public:
  explicit PythonSubscriber(py::object target) : target_(std::move(target)) {}

  py::object module_call(py::handle module, const Arguments&, const Proceed& proceed) override {
    if (is_in_call) return proceed();
    bool is_wanted = false;
    const auto enter = [&] { is_in_call |= is_wanted = tell("enter_module", module).cast<bool>(); };
    return around(enter, proceed, [&](const py::object& result) {
      if (std::exchange(is_wanted, false) && (is_in_call = false, result)) tell("leave_module");
    });
  }
  py::object backward(const Arguments&, const Proceed& proceed) override {
    tell("begin_backward");
    py::object result = proceed();
    if (result) tell("end_backward");
    return result;
  }

  bool is_in_call = false;

 private:
  template <class... Details>
  py::object tell(const char* method, const Details&... details) {
    const OutsideCompiler untraced;
    const OutsideModes unrecorded;
    return target_.attr(method)(details...);
  }

  py::object target_;
};

// An outer subscriber wraps the inner ones, so a time that it measures includes theirs.
void subscribe(const std::shared_ptr<Subscriber>& subscriber, bool outermost) {
  Subscribers all = *subscribers;
  all.insert(outermost ? all.begin() : all.end(), subscriber);
  subscribers = std::make_shared<Subscribers>(std::move(all));
  subscriber->set_subscribed(true);
}

void unsubscribe(const std::shared_ptr<Subscriber>& subscriber) {
  Subscribers all = *subscribers;
  const auto found = std::find(all.begin(), all.end(), subscriber);
  if (found == all.end()) return;
  all.erase(found);
  subscribers = std::make_shared<Subscribers>(std::move(all));
  subscriber->set_subscribed(false);
}

void load_api(const py::object& names, const py::dict& installed_patches) {
  const auto get = [&](const char* name) -> py::object { return names.attr(name); };
  the_api = {get("tensor_type"),        get("module_type"),     get("next_node_number"),
             get("graph_task_id"),      get("set_eval_frame"),  get("module_call_code"),
             get("queue_callback"),     get("hook_carrier"),    get("backward_conditions"),
             get("has_modes"),          get("without_modes"),   get("node_number_name"),
             get("tensor_hooks_name"),  get("take_hooks_name"), get("call_name"),
             get("compiled_call_name"), get("checkpoint_name"), get("version_name"),
             get("base_name"),          get("parameter_type"),  installed_patches};
}

py::object outside_compiler(const py::object& function, bool keeps_modes = false) {
  return callable([function, keeps_modes](const Arguments& arguments) {
    const OutsideCompiler untraced;
    std::optional<OutsideModes> unrecorded;
    if (!keeps_modes) unrecorded.emplace();
    return arguments.pass_to(function);
  });
}

// Returns a function that calls `first`, and then `second` with the same arguments. It is native, so that the
// compiler and torch function modes see `first` as if it had been called directly.
py::object chained(const py::object& first, const py::object& second) {
  return callable([first, then = outside_compiler(second)](const Arguments& arguments) {
    py::object result = stolen(arguments.pass_to(first));
    return result && stolen(arguments.pass_to(then)) ? result.release().ptr() : nullptr;
  });
}

}  // namespace

const Api& api() { return the_api; }

py::object own_compiled_call(py::handle module) {
  const py::object members = checked(PyObject_GenericGetDict(module.ptr(), nullptr));
  const py::handle found = PyDict_GetItem(members.ptr(), api().compiled_call_name.ptr());
  return found ? py::reinterpret_borrow<py::object>(found) : py::none();
}

void bind_events(py::module_& module) {
  py::enum_<Event>(module, "Event", py::module_local())
      .value("MODULE_CALL", Event::kModuleCall)
      .value("BACKWARD", Event::kBackward)
      .value("CHECKPOINT", Event::kCheckpoint)
      .value("STATE_DICT", Event::kStateDict);
  py::class_<Subscriber, std::shared_ptr<Subscriber>>(module, "Subscriber", py::module_local())
      .def("subscribe", subscribe, "outermost"_a)
      .def("unsubscribe", unsubscribe);
  py::class_<PythonSubscriber, Subscriber, std::shared_ptr<PythonSubscriber>>(module, "PythonSubscriber",
                                                                              py::module_local())
      .def(py::init<py::object>(), "target"_a)
      .def_readonly("is_in_call", &PythonSubscriber::is_in_call);
  module.def("load_api", load_api, "names"_a, "installed_patches"_a);
  module.def("hook", hook, "event"_a, "found"_a);
  module.def("reaches", reaches, "event"_a, "trigger"_a);
  module.def("outside_compiler", outside_compiler, "function"_a, "keeps_modes"_a = false);
  module.def("chained", chained, "first"_a, "second"_a);
}

}  // namespace stepkit::torch
