// Keeping Ctrl-C out of code that must not stop halfway.
//
// Python runs a signal's handler between any two instructions of the main thread, and so can raise even
// before the first line of an `__exit__`. Only native code can close that gap.
#pragma once

#include <pybind11/pybind11.h>

namespace stepkit::python {

// While one exists in the main thread, signals are only noted. Their handlers run at the first instruction
// that Python reaches afterwards.
class DeferredSignals {
 public:
  DeferredSignals();
  DeferredSignals(const DeferredSignals&) = delete;
  ~DeferredSignals();

  // Whether this is the outermost one, in the thread that handles signals.
  bool is_in_charge() const { return has_replaced_handlers_; }
  // Treats what a handler has just raised in the same way.
  static void raise_later(const pybind11::error_already_set& error);

 private:
  bool has_replaced_handlers_ = false;
};

// For a call that can safely be repeated. An interrupt is put off until it has succeeded.
template <class Call>
auto despite_interrupts(const Call& call) {
  try {
    return call();
  } catch (const pybind11::error_already_set& error) {
    if (error.matches(PyExc_Exception)) throw;
    const DeferredSignals deferred;
    DeferredSignals::raise_later(error);
    return call();
  }
}

}  // namespace stepkit::python
