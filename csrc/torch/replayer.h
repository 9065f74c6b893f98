// Runs recipes again, and so recomputes the storages that were discarded.
#pragma once

#include <mutex>

#include "torch/recipes.h"

namespace stepkit::torch {

class Replayer {
 public:
  // Called with each tensor that a replayed call saves, and that tensor's position among the saves.
  using OnSave = std::function<void(int position, py::handle tensor)>;

  // `parts` is a stepkit.torch._budget.replays.ReplayParts.
  Replayer(std::shared_ptr<Storages> storages, const py::object& parts);

  // Makes a discarded storage again, in a *burst* of replays as foreseen in budget/planner/expansion.h.
  // `before_op` is true if backward is waiting for the storage, as the plan expects.
  void recompute(const HandleRef& handle, bool before_op);
  // Replays one call on other storages. Returns its results, after its first argument if it writes to that.
  // `mode` is a dispatch mode to run it under, or None.
  py::list try_out(const Recipe& recipe, const std::vector<py::object>& inputs, const OnSave& on_save,
                   py::object mode);
  // Waits for a GPU's checksum comparisons, and raises if a replay differed. In a backward pass, replays
  // leave that wait to this call.
  void finish_checks();
  // The settings that choose PyTorch's kernels. The tuple is the same object for as long as they are equal.
  py::object read_settings();

  bool is_in_backward = false;
  std::vector<uint64_t> suspects;  // the keys of the calls that may have caused a replay to fail or differ

 private:
  class Scope;
  class Burst;

  py::object filled(py::handle pattern, const std::vector<py::object>& tensors) const;
  // Returns the call's results, or null if it was stopped after the save at position `last_save`.
  py::object run(Scope& scope, const Recipe& recipe, const std::vector<py::object>& inputs,
                 const OnSave& on_save, int last_save, py::object trial_mode = py::none());
  [[noreturn]] void fail(const std::string& cause, const py::error_already_set* reason = nullptr) const;

  const std::shared_ptr<Storages> storages_;
  const py::object parts_, error_type_, input_type_, statistic_type_, is_unusual_, is_grad_enabled_,
      set_grad_enabled_, is_cache_enabled_, set_cache_enabled_, push_hooks_, pop_hooks_, empty_;
  const py::tuple setting_getters_;
  py::object settings_;
  std::recursive_mutex mutex_;
  std::vector<uint64_t> unchecked_;  // the keys of the replays that await `finish_checks`
  bool has_unchecked_abandoned_ = false;
};

}  // namespace stepkit::torch
