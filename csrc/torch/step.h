// Runs one budget's step. It tracks the running phase and module, takes and returns the tensors that autograd
// saves, and fetches weights before their use. Only rare or slow work calls into Python.
#pragma once

#include "torch/hook_switch.h"
#include "torch/sampled_saves.h"
#include "torch/state.h"
#include "torch/tape.h"
#include "torch/temporary_finder.h"

namespace stepkit::torch {

// A *layer* is the id of a module, or 0.
class Step : public Subscriber {
 public:
  // `tape` is null if nothing is recomputed. `parts` is a stepkit.torch._budget.modules.StepParts.
  Step(const std::shared_ptr<State>& state, std::shared_ptr<Tape> tape, const py::object& parts);

  // Takes the budget's MemoryAccounting, its WeightHooks or None, and its Recomputer or None.
  void begin(py::object accounting, py::object weights, py::object recomputer);
  // Comes before the engine's step ends. Returns whether the step has been passive to its end.
  bool finish(bool succeeded);
  void end();

  // Whether the step wants what is saved now. It does not in a forked child, nor in a signal handler that has
  // interrupted the engine.
  bool wants_saves() const {
    return accounting_ && forks_ == timing::count_forks() && !swapper_->is_entered_by_this_thread();
  }
  // Gives `tensor`'s storage to the engine, if it can move, and attaches `view`, which was made from
  // `tensor`. `in_graph` is what autograd saved: `tensor` itself, or the DTensor that it is the shard of.
  void save(KeptView& view, py::handle tensor, py::handle in_graph);
  // Called after each save, to tell the tape. Returns the running layer.
  Address note_saved(py::handle tensor, const KeptView& view);
  // For a saved tensor of a subclass: gives the engine its views of weights. Returns those views, or null if
  // there are none. Pass them to `fetch` before their use.
  py::object adopt_views_in(py::handle tensor);
  void fetch(const py::object& weights);
  // The program has assigned to the tensor's `data`.
  void note_new_data(py::handle tensor);
  py::object restore(const KeptView& view, Address layer);
  // Replaces `save` in a step without hooks, for tensors that were found by reading autograd's graph.
  std::vector<std::shared_ptr<KeptView>> save_unhooked(const py::list& tensors);
  Address layer() const { return calls_.empty() ? 0 : reinterpret_cast<Address>(calls_.back().module.ptr()); }
  // Called before a backward pass runs the program's code, which may save tensors. See hook_switch.h.
  void put_hooks_back() const { hook_switch_.is_off() && is_here() ? hook_switch_.put_back() : void(); }

  // For the passive mode; see passive.cpp.
  // Called before each save and each restore. True means that the step is passive, and skips the engine.
  bool sample_save(py::handle tensor);
  bool sample_restore(SampledSaves::Save& save) {
    save.was_restored = true;
    return sample(Hook::kRestore) && (restored_ = save.layer, true);
  }
  // Whether saved tensors need not be detached yet.
  bool keeps_given_tensors() const { return is_passive() && !swapper_->engine().expects_dropped_graph(); }
  // Called as any saved tensor is made and dropped. Only those of a sampling step are tracked.
  void add_sampled(SampledSaves::Save& save) {
    swapper_->engine().is_sampling() ? sampled_.add(save) : void();
  }
  void remove_sampled(const SampledSaves::Save& save) {
    has_dropped_graph_ |= sampled_.remove(save) && (passes_.empty() || !save.was_restored);
  }

  py::object module_call(py::handle module, const Arguments&, const Proceed& proceed) override;
  py::object backward(const Arguments& arguments, const Proceed& proceed) override;
  py::object checkpoint(py::object recompute) override;
  void state_dict(py::handle module) override;

  // Whether this thread is running the step. On a GPU, backward runs in autograd's threads.
  bool is_here() const;
  bool is_in_forward() const { return is_own_thread() && to_int(invoke(api().graph_task_id)) < 0; }
  py::handle running_module() const { return calls_.empty() ? py::handle(Py_None) : calls_.back().module; }
  // For error messages: the phase, the current layer, and the child layer that has just returned, or 0.
  std::tuple<const char*, Address, Address> place(bool op_has_ended) const;
  // By layer: the most that its own calls have had saved at once in this step.
  py::dict saved_by_layer() const;
  // Whether a module is running whose calls the tape must not see.
  bool hides_calls() const;
  size_t foreign_tensors_on(py::handle storage) const;

  TemporaryFinder temporaries;
  Bytes smallest_noted = 0;              // the accounting is not told of smaller saved tensors
  py::object graph_reader = py::none();  // called with modules' inputs and outputs, and backward's roots
  size_t backward_passes = 0;
  bool saw_own_device = false;
  py::object other_device = py::none();

 private:
  struct ModuleCall {
    size_t number;
    py::handle module;
    bool is_ordinary;                     // see `is_ordinary`
    int children = 0;                     // the module calls that it has finished so far
    bool is_special = false;              // see `is_special`
    py::object first_node = py::int_(0);  // autograd's next node number when the call began
  };
  struct Layer {
    std::shared_ptr<SavedBytes> saved = std::make_shared<SavedBytes>();
    // Weights that the layer has saved without their being locked, as when it reads a child's weight
    // directly. The key is ModuleCall::children at that save, so that later calls lock them there.
    std::unordered_map<int, std::vector<PyObject*>> borrowed_weights{};
  };

  struct BackwardPass {
    size_t number;
    py::object outputs;
    bool creates_graph;
  };
  enum class Hook { kSave = 1, kRestore, kModuleCall, kBackward, kGradients, kEnd };

  bool is_passive() const { return swapper_->engine().is_passive(); }
  void begin_sampling();
  bool sample(Hook hook, Bytes bytes = 0);
  void sample_backward(py::handle outputs, bool accumulates);
  void require_active();
  void become_active();
  void register_sampled_saves();

  bool is_own_thread() const;
  bool is_tensors_memory(py::handle tensor, py::handle storage, const StorageMemory& memory) const;
  bool is_ordinary(py::handle module);
  bool is_ordinary_type(py::handle module);
  bool is_special(py::handle module) const;
  void read_graph_below(const py::object& values);
  py::object run_backward(const Proceed& proceed);
  bool is_activation(py::handle base) const;
  void enter(py::handle module, const Arguments& inputs, size_t number);
  void leave(size_t number, const py::object& output);
  void lock_weights(py::list weights);
  void lock_weights_of(py::handle module);

  const std::shared_ptr<Swapper> swapper_;
  const std::shared_ptr<Storages> storages_;
  const std::weak_ptr<State> state_;  // weak, since a graph can keep the step alive after its budget
  const std::shared_ptr<Tape> tape_;
  const py::object parts_, is_autocast_on_, running_node_, is_ignored_, is_capturing_, are_hooks_enabled_,
      parameters_name_, children_name_;
  const py::str variable_name_ = interned("variable");
  const Bytes budget_;
  py::object accounting_, weights_, recomputer_, layer_names_, special_layers_;  // null outside a step
  bool moves_casts_ = false;

  std::thread::id thread_;
  int forks_ = 0;
  const char* phase_ = "outside a step";
  std::vector<ModuleCall> calls_;
  std::vector<BackwardPass> passes_;  // the running ones, outermost first
  size_t count_ = 0, passes_before_step_ = 0;
  SampledSaves sampled_{storages_->without_transforms};
  HookSwitch hook_switch_{parts_};
  bool needs_hooks_in_backward_ = false;  // some backward pass has saved a tensor, or may have done so unseen
  bool has_tried_sampling_ = false;
  bool has_dropped_graph_ = false;  // a sampled save has died, and not by backward's use of it
  bool skips_gradients_ = false;    // a passive step neither hooks nor adopts gradients
  // The layer that returned last, the layer whose saved tensor was restored last, and the layer whose saved
  // tensor is being restored now.
  Address left_ = 0, restored_ = 0;
  std::optional<Address> restoring_;
  bool awaits_first_save_ = false, was_following_ = false;
  std::unordered_map<Address, Layer> layers_;
  std::unordered_map<PyTypeObject*, bool> is_ordinary_type_;
};

}  // namespace stepkit::torch
