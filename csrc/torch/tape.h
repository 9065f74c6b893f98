// Logs each PyTorch call that a step makes, and keeps a recipe for each call that its plan replays. It runs
// inside a torch function mode. All that is rare or slow is left to Python: see Recomputer in
// stepkit/torch/_budget/recomputer.py.
#pragma once

#include "torch/call_arguments.h"
#include "torch/live_values.h"
#include "torch/packed_mask.h"
#include "torch/replayer.h"

namespace stepkit::torch {

class Tape {
 public:
  // `owner` is a weak proxy of the Recomputer. `parts` is a stepkit.torch._budget.recomputer.TapeParts.
  Tape(std::shared_ptr<Storages> storages, py::object owner, const py::object& parts);
  Tape(const Tape&) = delete;
  ~Tape() { storages_->on_discard = nullptr; }

  // Returns whether the step's calls are wanted. If they are not, `end` must follow.
  bool begin();
  void end();
  // True from `begin` to `end`.
  bool is_on() const { return values_.log && !is_early_; }
  // The tape begins at the step's first saved buffer, which tells what plan the step has. But a layer before
  // that, or one that is running then, may make much of the step's memory. So the log starts *early*, at the
  // first product or attention that needs gradients, and is dropped if the tape is not wanted. Of the calls
  // that end before the tape begins, only the first can be replayed.
  bool is_early() const { return is_early_; }

  // Runs the call. `kwargs` may be null.
  PyObject* record(PyObject* function, PyObject* args, PyObject* kwargs);
  // Autograd has saved the tensor in forward. `handle` is null if its storage cannot move.
  void note_saved(py::handle tensor, const HandleRef& handle);
  // `modules` is the number of module calls that are running now.
  void note_depth(size_t modules) {
    depth_ = static_cast<int>(modules), least_depth_ = std::min(least_depth_, depth_);
  }
  // Called before a write to these tensors that the tape will not see, such as an optimizer's update.
  void before_write(const py::iterable& tensors);
  void taint(Value& value);
  // Bars the calls in Replayer::suspects from replays for good, and drops the good verdicts of all other
  // calls, so that those get new trials. Returns whether there were any suspects.
  bool distrust_suspects();
  void begin_backward() { replayer.is_in_backward = true, values_.spoil_kept_aliases(); }
  void end_round() { ++values_.round; }
  bool has_recipes() const { return !any_recipe_.expired(); }
  // Recomputes all that is discarded, and forgets every recipe. A failure raises at its tensor's use.
  void settle();
  // Settles before the step ends, unless the plan abandons what is left.
  void settle_at_end();

  const std::shared_ptr<Swapper> swapper;
  Replayer replayer;
  bool is_logging = false;
  bool may_log_early = false;
  bool has_deferred = false;  // products were deferred lately, so a followed step reports them too
  bool is_trying = false;     // the step has made a call that no earlier one made at that point

 private:
  // The fields of stepkit.torch._compat.roles.Role, in the same order.
  struct Role {
    bool is_ignored{}, escapes{}, is_in_place{}, is_random{}, has_statistics{}, can_replay{},
        drops_arguments{}, is_convolution{}, is_product{}, is_attention{}, leaves_unwritten{},
        is_last_resort{}, is_library_layer{}, makes_alias{}, is_indexed_write{}, replaces_data{},
        is_factory{};
  };
  struct Operand {
    Sighting seen;
    ValueRef value;
  };
  // What a call's trial has found.
  struct Verdict {
    double growth = 1;               // as in CallLog::Entry; negative if the call is not to be replayed
    int mask_position = -1;          // among the tensors that it saves
    int saves = 0;                   // tensors saved in the trial; the position holds only for this count
    bool has_own_generator = false;  // as in Recipe
    bool is_untried = false;         // there was no room for a trial, so the call is a last resort
  };
  struct Made {
    ValueRef value;
    bool is_hidden;
    int position;
    budget::Moment saved_at{};
    std::optional<Sighting> seen{};  // unless it is hidden
    int element_bytes = 0;           // if it is hidden and may be a mask
  };
  struct RunningCall {
    budget::CallLog::Entry entry;
    std::vector<Operand> inputs;
    std::vector<Made> made;
    std::shared_ptr<Recipe> recipe;
    HandleRef target_handle;  // if it saves what it writes in place
    bool is_in_place = false, is_attention = false, needs_verdict = false, is_on_trial = false;
    bool has_gradients = true;  // false in the forward of a custom Function
    int saves = 0;
    Verdict verdict{};  // once it is known, if the call can be replayed
    std::optional<PackedMask> packed_mask;
  };

  template <class... Details>
  py::object ask(const char* method, const Details&... details) {
    const OutsideCompiler untraced;
    return owner_.attr(method)(details...);
  }
  bool abandon_if_past(int op);
  void before_write_in_backward(const Sighting& seen);
  void announce_writes(const Role& role, PyObject* args, PyObject* kwargs);
  void log_early(const CallArguments& arguments);
  void keep_early_recipe(RunningCall& call);
  void give_early_recipe();
  size_t role_of(PyObject* function, PyObject* args, PyObject* kwargs);
  void sight_inputs(RunningCall& call, const Role& role, const CallArguments& arguments, bool is_logged,
                    bool escapes);
  bool is_logged_in_function(const Role& role);
  int first_safe_reader() const;
  void overwrite(const Operand& target);
  void link(const ValueRef& value, const HandleRef& handle);
  const budget::CallPlan* plan_for(size_t call, uint64_t key) const;
  void watch(const ValueRef& value, const Sighting& seen, bool may_be_scales = false);
  void check_last_resort(const ValueRef& value);
  PyObject* run_logged(RunningCall& call, size_t serial, PyObject* function, PyObject* args, PyObject* kwargs,
                       const CallArguments& arguments);
  void check_inputs(RunningCall& call);
  void find_results(RunningCall& call, py::handle result);
  void enter_outputs(RunningCall& call, bool watches);
  std::shared_ptr<Recipe> write_recipe(const RunningCall& call, const Role& role, py::handle function,
                                       const CallArguments& arguments);
  std::shared_ptr<KeptView> hold(const Operand& input, bool stay);
  void give_recipe(const ValueRef& value, const std::shared_ptr<Recipe>& recipe, const budget::CallPlan& plan,
                   size_t call);
  void keep_recipe(RunningCall& call);
  void enter_mask(RunningCall& call);
  void keep_mask(RunningCall& call, const ValueRef& mask, const ValueRef& packed);

  const std::shared_ptr<Storages> storages_;
  const py::object owner_, is_grad_enabled_, is_tuning_, make_input_, error_type_, deferred_type_,
      unpack_mask_, is_in_function_;
  const py::tuple constant_types_, obstacles_;
  LiveValues values_;
  py::dict serials_;  // by function: its place in `roles_`
  // Entry 0 is the role of other libraries' functions, whose tensors escape.
  std::vector<Role> roles_{{false, true}};
  std::unordered_map<uint64_t, Verdict> verdicts_;  // by key
  std::vector<py::object> input_stand_ins_;
  std::weak_ptr<char> any_recipe_;
  int64_t recipes_ = 0;
  int abandoned_in_op_ = -1;
  bool is_early_ = false;
  // Set only once a plan has been refused, because calls that vary inside a Function make each step a new
  // kind.
  bool logs_last_resorts_ = false;
  std::shared_ptr<Recipe> early_recipe_;  // until the plan is known
  int depth_ = 0, least_depth_ = 0;       // of module calls: now, and the least since the last logged call
  // For the latest custom Function with a logged call: autograd's next node number inside its forward, and
  // the index of its first logged call.
  int64_t node_after_function_ = -1;
  int function_start_ = 0;
  static inline thread_local RunningCall* running_ = nullptr;
  const py::str out_name_ = interned("out"), max_norm_name_ = interned("max_norm"),
                inplace_name_ = interned("inplace");
};

}  // namespace stepkit::torch
