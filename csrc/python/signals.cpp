#include "python/signals.h"

#include <deque>

#include "python/bindings.h"
#include "python/callable.h"

namespace stepkit::python {
namespace {

// A signal's handler and number, or null and what a handler has raised.
struct Deferred {
  py::object handler;
  py::object argument;
};

// Leaked, because the interpreter may be gone when static objects are destroyed.
struct Signals {
  // The functions of `signal` are written in Python around these, and so could be interrupted themselves.
  py::module_ module = py::module_::import("_signal");
  py::object get_handler = module.attr("getsignal");
  py::object set_handler = module.attr("signal");
  std::deque<Deferred> waiting{};
  bool is_delivery_queued = false;
}* signals;

thread_local int depth = 0;

void queue_delivery();

// Python calls this in the main thread, at a point where it would run a handler.
int deliver_one(void*) {
  signals->is_delivery_queued = false;
  if (depth > 0 || signals->waiting.empty()) return 0;
  const Deferred next = std::move(signals->waiting.front());
  signals->waiting.pop_front();
  queue_delivery();
  PyObject* const argument = next.argument.ptr();
  if (!next.handler) return PyErr_SetObject(py::type::handle_of(argument).ptr(), argument), -1;
  PyObject* const frame = PyEval_GetFrame() ? reinterpret_cast<PyObject*>(PyEval_GetFrame()) : Py_None;
  const auto result = py::reinterpret_steal<py::object>(
      PyObject_CallFunctionObjArgs(next.handler.ptr(), argument, frame, nullptr));
  return result ? 0 : -1;
}

void queue_delivery() {
  if (!signals->waiting.empty() && !signals->is_delivery_queued)
    signals->is_delivery_queued = Py_AddPendingCall(deliver_one, nullptr) == 0;
}

// Returns false outside the main thread, where no handler runs. Only Python's record of the handler changes:
// the system's may have flags, or be another library's that calls Python's.
bool replace_handler(int number, const py::object& handler, const struct sigaction& action) {
  for (;;) {
    if (PyErr_CheckSignals() == 0) {
      if (py::reinterpret_steal<py::object>(
              PyObject_CallFunction(signals->set_handler.ptr(), "iO", number, handler.ptr()))) {
        return sigaction(number, &action, nullptr), true;
      }
      if (PyErr_ExceptionMatches(PyExc_ValueError)) return PyErr_Clear(), false;
    }
    DeferredSignals::raise_later(py::error_already_set());
  }
}

// A function or a method that runs with signals deferred.
struct Uninterrupted {
  py::object function;
};

}  // namespace

DeferredSignals::DeferredSignals() {
  if (depth++ > 0) return;
  const py::error_scope keep_error;
  for (int number = 1; number < NSIG; ++number) {
    const py::object handler = signals->get_handler(number);
    if (!PyCallable_Check(handler.ptr())) continue;
    const py::object note = callable([handler](const Arguments& arguments) {
      signals->waiting.push_back({handler, py::reinterpret_borrow<py::object>(arguments.first())});
      return none();
    });
    Replaced replaced{number, handler, note, {}};
    sigaction(number, nullptr, &replaced.action);
    if (!replace_handler(number, note, replaced.action)) return;
    replaced_.push_back(std::move(replaced));
  }
}

DeferredSignals::~DeferredSignals() {
  const py::error_scope keep_error;
  for (const Replaced& replaced : replaced_) {
    if (signals->get_handler(replaced.number).is(replaced.stand_in))
      replace_handler(replaced.number, replaced.handler, replaced.action);
  }
  if (--depth == 0) queue_delivery();
}

void DeferredSignals::raise_later(const py::error_already_set& error) {
  signals->waiting.push_back({py::object(), error.value()});
}

void bind_signals(py::module_& module) {
  signals = new Signals;
  py::class_<Uninterrupted>(module, "Uninterrupted", py::module_local(), py::dynamic_attr())
      .def(py::init<py::object>(), py::arg("function"))
      .def("__call__",
           [](const Uninterrupted& self, const py::args& arguments, const py::kwargs& keywords) {
             const DeferredSignals deferred;
             return checked(PyObject_Call(self.function.ptr(), arguments.ptr(), keywords.ptr()));
           })
      .def(
          "__get__",
          [](const py::object& self, const py::object& instance, const py::object&) {
            return instance.is_none() ? self : checked(PyMethod_New(self.ptr(), instance.ptr()));
          },
          py::arg("instance"), py::arg("owner") = py::none());
}

}  // namespace stepkit::python
