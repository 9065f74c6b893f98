// Takes stepkit's hooks for saved tensors off during a backward pass that is not expected to save anything.
//
// Autograd copies the thread's hooks several times for every node, and takes the GIL for each copy. That is
// nearly a tenth of a step that is bound by the host.
#pragma once

#include "torch/events.h"

namespace stepkit::torch {

class HookSwitch {
 public:
  // `parts` is a stepkit.torch._budget.modules.StepParts.
  explicit HookSwitch(const py::object& parts)
      : own_hooks_(parts.attr("own_hooks")),
        top_(parts.attr("top_hooks")),
        push_(parts.attr("push_hooks")),
        pop_(parts.attr("pop_hooks")),
        are_enabled_(parts.attr("are_hooks_enabled")) {}

  // While it lives the hooks are off, unless the program has hooks of its own.
  class Off {
   public:
    explicit Off(HookSwitch& owner) : owner_(owner) { owner_.take_off(); }
    Off(const Off&) = delete;
    ~Off() {
      const py::error_scope keep_error;
      if (!stolen(with_python_errors([&] { return owner_.put_back(), none(); }))) PyErr_Clear();
      owner_.taken_ = py::object();
    }

   private:
    HookSwitch& owner_;
  };

  bool is_off() const { return static_cast<bool>(taken_); }
  // Inside an autograd node, the hooks stay on only until the node ends, when autograd resets them.
  void put_back() const {
    if (is_off() && !has_any() && holds(are_enabled_))
      checked(PyObject_Call(push_.ptr(), taken_.ptr(), nullptr));
  }

 private:
  bool has_any() const { return !invoke(top_, py::bool_(true)).is_none(); }
  void take_off() {
    const OutsideCompiler untraced;
    py::object own = invoke(own_hooks_);
    if (own.is_none()) return;
    invoke(pop_);
    if (has_any())
      checked(PyObject_Call(push_.ptr(), own.ptr(), nullptr));
    else
      taken_ = std::move(own);
  }

  const py::object own_hooks_, top_, push_, pop_, are_enabled_;
  py::object taken_;  // the pack and unpack hooks
};

}  // namespace stepkit::torch
