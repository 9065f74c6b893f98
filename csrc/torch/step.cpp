#include "torch/step.h"

#include "memory/overflow.h"

namespace stepkit::torch {

using Origin = budget::Engine::Origin;

Step::Step(const std::shared_ptr<State>& state, std::shared_ptr<Tape> tape, const py::object& parts)
    : temporaries(state->storages(), parts),
      swapper_(state->storages()->swapper.shared_from_this()),
      storages_(state->storages()),
      state_(state),
      tape_(std::move(tape)),
      parts_(parts),
      is_autocast_on_(parts.attr("is_autocast_on")),
      running_node_(parts.attr("running_node")),
      is_ignored_(storages_->memory.attr("is_ignored")),
      is_capturing_(swapper_->device == kCpu ? py::object() : storages_->memory.attr("is_capturing")),
      are_hooks_enabled_(parts.attr("are_hooks_enabled")),
      parameters_name_(parts.attr("parameters_name")),
      children_name_(parts.attr("children_name")),
      budget_(parts.attr("budget").cast<Bytes>()) {}

void Step::begin(py::object accounting, py::object weights, py::object recomputer) {
  layer_names_ = accounting.attr("names");
  accounting_ = std::move(accounting);
  weights_ = weights.is_none() ? py::object() : std::move(weights);
  if (weights_) special_layers_ = weights_.attr("special_layers");
  moves_casts_ = weights_ && weights_.attr("moves_casts").cast<bool>();
  recomputer_ = recomputer.is_none() ? py::object() : std::move(recomputer);
  thread_ = std::this_thread::get_id(), forks_ = timing::count_forks();
  phase_ = "before forward";
  temporaries.begin_step();
  left_ = restored_ = 0;
  skips_gradients_ = false;
  awaits_first_save_ = tape_ != nullptr, was_following_ = false;
  has_tried_sampling_ = has_dropped_graph_ = false, passes_before_step_ = backward_passes;
  swapper_->become_active = [this] { become_active(); };
  is_ordinary_type_.clear();
  for (auto at = layers_.begin(); at != layers_.end();) {
    const Layer& each = at->second;
    const bool is_unused = std::exchange(each.saved->peak, 0) == 0 && each.borrowed_weights.empty();
    at = is_unused ? layers_.erase(at) : std::next(at);
  }
}

void Step::end() {
  accounting_ = weights_ = recomputer_ = layer_names_ = special_layers_ = py::object();
  swapper_->become_active = nullptr;
  calls_.clear(), passes_.clear(), sampled_.clear();
  phase_ = "outside a step";
  temporaries.enter("", 0);
}

bool Step::is_own_thread() const {
  return thread_ == std::this_thread::get_id() && forks_ == timing::count_forks();
}

// A followed step skips the call of `is_ignored`: if it is being traced, it departs at its next save anyway.
bool Step::is_here() const {
  if (!wants_saves() || (!swapper_->engine().is_following() && holds(is_ignored_))) return false;
  return is_own_thread() || (!passes_.empty() && to_int(invoke(api().graph_task_id)) >= 0);
}

// Inputs, module buffers and autocast's cached weights are no activations: the program keeps them too.
bool Step::is_activation(py::handle base) const {
  if (is_true(base, attribute().is_leaf)) return false;
  return to_int(call_method(base, attribute().element_size)) != 2 ||
         !parts_.attr("is_cast_weight")(base).cast<bool>();
}

// Whether the storage counts towards the budget. Memory that PyTorch does not own, such as a view of a mapped
// dataset, does not. Nor does a dataset that has overflowed into a file, if `tensor` is a batch out of it.
bool Step::is_tensors_memory(py::handle tensor, py::handle storage, const StorageMemory& memory) const {
  if (!storages_->is_on_device(memory) || !memory.data) return false;
  if (memory::Overflow::instance().owns(reinterpret_cast<Address>(memory.data)) &&
      to_int(py::getattr(tensor, attribute().nbytes)) <= memory.bytes / 2) {
    // A batch may need a gradient, as for a penalty on it. A dataset does not, unlike a trainable weight.
    const py::object base = py::getattr(tensor, api().base_name);
    if (!is_true(base.is_none() ? tensor : py::handle(base), attribute().requires_grad)) return false;
  }
  return memory.is_allocator_s_own() || call_method(storage, attribute().resizable).ptr() == Py_True;
}

void Step::save(KeptView& view, py::handle tensor, py::handle in_graph) {
  const py::object storage = storage_of(tensor);
  if (!storage) return;
  HandleRef handle = storages_->find(storage);
  if (const StateStorage* state = StateStorage::of(handle)) {
    saw_own_device = true;
    const bool is_weight = weights_ && state->kind != budget::kSaved;
    if (is_weight && !calls_.empty() && !swapper_->engine().locked().count(state->id)) {
      std::vector<PyObject*>& known = layers_[layer()].borrowed_weights[calls_.back().children];
      if (!std::count(known.begin(), known.end(), state->any_identity()))
        known.push_back(state->any_identity());
    }
    return view.attach(std::move(handle));
  }
  const bool is_new = !handle || Storage::of(handle).is_only_for_replay;
  Origin origin = Origin::kResident;
  if (is_new) {
    const StorageMemory& memory = storages_->layout.memory_of(storage);
    saw_own_device |= storages_->is_on_device(memory);
    if (!saw_own_device) other_device = tensor.attr("device");
    if (!is_tensors_memory(in_graph, storage, memory)) return;
    const bool is_older = storages_->count(storage, memory);
    is_older ? temporaries.note_input(tensor, storage) : temporaries.note_saved(tensor, storage);
    if (memory.bytes >= smallest_noted && !swapper_->engine().is_following() &&
        !swapper_->unmanaged.has(storage))
      accounting_.attr("note_saved")(tensor, layer());
    if (!storages_->can_be_freed(memory)) return;
    const py::object viewed = py::getattr(in_graph, api().base_name);
    const py::handle base = viewed.is_none() ? in_graph : py::handle(viewed);
    if (PyObject_TypeCheck(base.ptr(), reinterpret_cast<PyTypeObject*>(api().parameter_type.ptr()))) return;
    if (!view.is_unhooked && !is_activation(base)) origin = Origin::kBorrowed;
    // This may adopt the storage as state. The view is then attached to that record below.
    if (origin == Origin::kBorrowed && moves_casts_ && !handle && !is_true(base, attribute().is_leaf))
      weights_.attr("adopt_saved_cast")(base);
  }
  if (view.is_the_given_tensor() || (is_capturing_ && holds(is_capturing_))) return;

  const Swapper::Exclusive engine(*swapper_);
  // Another thread may have saved the storage meanwhile.
  const bool has_record = handle || (handle = storages_->find(storage));
  if (!has_record) handle = storages_->add(std::make_unique<Storage>(*storages_, storage));
  Storage& record = Storage::of(handle);
  if (std::exchange(record.is_only_for_replay, false) || !has_record) {
    engine->add(record.id, record.memory().bytes, origin);
    record.note_saved_by(layers_[layer()].saved);
  }
  view.attach(handle);
  if (!view.is_unhooked) engine->use({{record.id, true}}, budget::OpKind::kSave);
}

py::object Step::adopt_views_in(py::handle tensor) {
  const py::object views = weights_ ? weights_.attr("adopt_views_in")(tensor) : py::object();
  return views && py::len(views) ? views : py::object();
}

void Step::fetch(const py::object& weights) {
  if (const std::shared_ptr<State> state = state_.lock(); state && is_here())
    require_active(), state->lock(weights, budget_ / 2, false, !passes_.empty());
}

void Step::note_new_data(py::handle tensor) {
  if (const std::shared_ptr<State> state = state_.lock(); state && state->knows(tensor) && is_here())
    require_active(), state->take_new_data(tensor, !passes_.empty());
}

// With hooks, each tensor would have begun an op as it was saved, and all but the largest could have been
// evicted by now. So their bytes are noted as avoidable.
std::vector<std::shared_ptr<KeptView>> Step::save_unhooked(const py::list& tensors) {
  std::vector<std::shared_ptr<KeptView>> views;
  Bytes total = 0, largest = 0;
  for (const py::handle each : tensors) {
    const Bytes before = swapper_->engine().resident_bytes();
    save(*views.emplace_back(std::make_shared<KeptView>(each, KeptView::Unhooked{})), each, each);
    total += swapper_->engine().resident_bytes() - before;
    largest = std::max(largest, swapper_->engine().resident_bytes() - before);
  }
  const Swapper::Exclusive engine(*swapper_);
  engine->note_avoidable(total - largest);
  for (const std::shared_ptr<KeptView>& view : views) {
    if (view->handle() && !StateStorage::of(view->handle()))
      engine->use({{view->handle()->slot.id, true}}, budget::OpKind::kSave);
  }
  return views;
}

void Step::read_graph_below(const py::object& values) {
  if (graph_reader.is_none() || !values) return;
  const OutsideCompiler untraced;
  const OutsideModes unrecorded;
  graph_reader(values);
}

// The tape starts at the step's first saved buffer, and again at the first save after an update.
// Its log may be a little older: see Tape::is_early.
Address Step::note_saved(py::handle tensor, const KeptView& view) {
  needs_hooks_in_backward_ |= !passes_.empty() && !passes_.front().creates_graph;
  if (recomputer_ && (tape_->is_on() || awaits_first_save_) && is_in_forward()) {
    if (tape_->is_on() || tape_->is_early())
      tape_->note_saved(tensor, is_plain_tensor(tensor) ? view.handle() : nullptr);
    if ((tape_->is_on() ? !tape_->is_logging : swapper_->engine().has_saved()) && !holds(is_ignored_)) {
      awaits_first_save_ = false;
      was_following_ = false;  // makes the next module update the mode, which cannot go off inside a call
      recomputer_.attr("start_logging")();
    }
  }
  return layer();
}

py::object Step::restore(const KeptView& view, Address saved_by) {
  const HandleRef& handle = view.handle();
  const auto note_node = [&] {
    temporaries.is_on() ? temporaries.enter_node(invoke(running_node_), saved_by) : void();
  };
  if (!handle) return note_node(), restored_ = saved_by, view.lend();
  restoring_ = saved_by;
  Storage& record = Storage::of(handle);
  py::object tensor;
  bool is_in_other_stream = false;
  try {
    while (!tensor) {
      if (record.checksum) tape_->replayer.recompute(handle, true);
      const Swapper::Exclusive engine(*swapper_);
      if (record.checksum) continue;
      engine->use({{record.id, !record.is_state()}}, budget::OpKind::kRestore);
      is_in_other_stream = swapper_->is_in_other_stream(record.id);
      tensor = view.lend();
    }
  } catch (...) {
    restoring_.reset();
    throw;
  }
  restored_ = saved_by, restoring_.reset();
  note_node();
  if (is_in_other_stream) storages_->memory.attr("keep_for_current_stream")(record.object);
  if (recomputer_ && tape_->is_trying) recomputer_.attr("check_restored")(record.id, record.object);
  return tensor;
}

bool Step::is_ordinary_type(py::handle module) {
  const auto known = is_ordinary_type_.find(Py_TYPE(module.ptr()));
  if (known != is_ordinary_type_.end()) return known->second;
  const bool answer = parts_.attr("is_ordinary_type")(py::type::handle_of(module)).cast<bool>();
  return is_ordinary_type_[Py_TYPE(module.ptr())] = answer;
}

// An ordinary module reads only its own weights, and the tape may see its calls. For other modules, StepParts
// and WeightHooks decide.
bool Step::is_ordinary(py::handle module) {
  static const py::handle forward = interned("forward").release();
  const py::object members = checked(PyObject_GenericGetDict(module.ptr(), nullptr));
  return is_ordinary_type(module) && !PyDict_GetItem(members.ptr(), forward.ptr()) &&
         !PyDict_GetItem(members.ptr(), api().compiled_call_name.ptr());
}

// Besides its parameters, a special module has other tensors that move: see WeightHooks.
bool Step::is_special(py::handle module) const {
  if (PySet_Contains(special_layers_.ptr(), checked(PyLong_FromVoidPtr(module.ptr())).ptr()) > 0) return true;
  return moves_casts_ && (!calls_.back().is_ordinary || py::len(module.attr(parameters_name_)) > 0) &&
         holds(is_autocast_on_);
}

bool Step::hides_calls() const {
  return std::any_of(calls_.begin(), calls_.end(), [this](const ModuleCall& call) {
    return !call.is_ordinary && parts_.attr("must_run_unseen")(call.module).cast<bool>();
  });
}

// Fetches and locks weights, up to half of the budget. While saved-tensor hooks are disabled, autograd would
// hold the weights that it saves until backward, so they go to `prepare_for_holders` instead.
void Step::lock_weights(py::list weights) {
  const std::shared_ptr<State> state = state_.lock();
  if (!calls_.empty() && layers_.count(layer())) {
    auto& borrowed = layers_.at(layer()).borrowed_weights;
    if (const auto known = borrowed.find(calls_.back().children); known != borrowed.end()) {
      for (PyObject* const identity : std::exchange(known->second, {})) {
        const py::object weight = state->tensor(identity);
        if (!weight.is_none()) weights.append(weight), known->second.push_back(identity);
      }
    }
  }
  if (!weights.empty() && !holds(are_hooks_enabled_))
    weights_.attr("prepare_for_holders")(std::exchange(weights, py::list()));
  state->lock(weights, budget_ / 2, false, !passes_.empty());
}

void Step::enter(py::handle module, const Arguments& inputs, size_t number) {
  if (passes_.empty()) phase_ = "in forward";
  left_ = 0;
  if (sample(Hook::kModuleCall)) return calls_.push_back({number, module, false});
  const OutsideCompiler untraced;
  const OutsideModes unrecorded;
  if (!PyDict_Contains(layer_names_.ptr(), checked(PyLong_FromVoidPtr(module.ptr())).ptr())) {
    if (weights_) weights_.attr("adopt_if_added")(module);
    accounting_.attr("see_module")(module);
  }
  const bool reads_own_weights = is_ordinary(module);
  calls_.push_back({number, module, reads_own_weights});
  if (tape_) tape_->note_depth(calls_.size());
  const char* const work = reads_own_weights ? "the forward pass" : Py_TYPE(module.ptr())->tp_name;
  temporaries.enter(passes_.empty() ? work : nullptr, layer());
  if (calls_.size() == 1 && passes_.empty() && !swapper_->engine().is_following()) {
    const auto first = std::find_if(inputs.values, inputs.values + inputs.size(), is_plain_tensor);
    if (first != inputs.values + inputs.size()) accounting_.attr("note_input")(py::handle(*first));
  }
  const bool is_following = swapper_->engine().is_following();
  const bool has_turned = std::exchange(was_following_, is_following) != is_following;
  if (recomputer_ &&
      (has_turned || !reads_own_weights || (calls_.size() == 1 && (!is_following || tape_->has_deferred))))
    recomputer_.attr(calls_.size() == 1 ? "enter_model" : "update_mode")();
  if (weights_) lock_weights_of(module);
  begin_sampling();
}

void Step::lock_weights_of(py::handle module) {
  bool reads_own_weights = calls_.back().is_ordinary;
  if (calls_.size() == 1) storages_->memory.attr("refuse_capture")();
  calls_.back().first_node = invoke(api().next_node_number);
  if ((reads_own_weights &= !(calls_.back().is_special = is_special(module)))) {
    for (const py::handle child : checked(PyMapping_Values(module.attr(children_name_).ptr())))
      reads_own_weights &= child.is_none() || is_ordinary_type(child);
  }
  lock_weights(reads_own_weights ? checked(PyMapping_Values(module.attr(parameters_name_).ptr()))
                                 : weights_.attr("read_directly")(module));
}

// `output` is null if the call has failed.
void Step::leave(size_t number, const py::object& output) {
  const auto found =
      std::find_if(calls_.rbegin(), calls_.rend(), [&](auto& call) { return call.number == number; });
  std::optional<ModuleCall> call;
  if (found != calls_.rend()) call = *found, calls_.erase(std::next(found).base());
  if (tape_) tape_->note_depth(calls_.size());
  if (call && output) temporaries.note_module_output(call->module, output);
  temporaries.enter(nullptr, layer());
  if (call) left_ = reinterpret_cast<Address>(call->module.ptr());
  if (call && !calls_.empty()) ++calls_.back().children;
  if (is_passive()) return;
  const bool updates_mode = recomputer_ && !(call && call->is_ordinary);
  const bool notes_output = accounting_ && call && output && !swapper_->engine().is_following();
  if (!updates_mode && !notes_output && !weights_) return;
  const OutsideCompiler untraced;
  const OutsideModes unrecorded;
  if (updates_mode) recomputer_.attr("update_mode")();
  if (notes_output) accounting_.attr("note_output")(output, call->module);
  if (weights_ && call && output && (call->is_special || state_.lock()->has_views_of_locked())) {
    require_active();
    weights_.attr("after_call")(call->module, output, call->first_node, py::cast(this));
  }
  if (weights_ && (output || calls_.empty())) lock_weights(py::list());
}

py::object Step::module_call(py::handle module, const Arguments& inputs, const Proceed& proceed) {
  if (!is_here()) return proceed();
  const size_t number = ++count_;
  const auto begin_call = [&] {
    put_hooks_back();
    for (size_t i = 0; i < inputs.size(); ++i)
      read_graph_below(py::reinterpret_borrow<py::object>(inputs.values[i]));
    enter(module, inputs, number);
  };
  return around(begin_call, proceed,
                [&](const py::object& output) { read_graph_below(output), leave(number, output); });
}

// Only a followed step may go without hooks, since its reference has shown what backward does.
py::object Step::run_backward(const Proceed& proceed) {
  if (passes_.size() != 1) return proceed();
  if (recomputer_ && tape_->has_deferred) {
    const Entered block(recomputer_.attr("around_backward")());
    return proceed();
  }
  if (needs_hooks_in_backward_ || passes_.front().creates_graph || !swapper_->engine().is_following())
    return proceed();
  const HookSwitch::Off without_hooks(hook_switch_);
  py::object result = proceed();
  needs_hooks_in_backward_ |= !swapper_->engine().is_following();
  return result;
}

py::object Step::backward(const Arguments& arguments, const Proceed& proceed) {
  if (!is_here()) return proceed();
  const size_t number = ++count_;
  const auto begin_pass = [&] {
    const OutsideCompiler untraced;
    const OutsideModes unrecorded;
    read_graph_below(py::reinterpret_borrow<py::object>(arguments.first()));
    // `autograd.grad` adds to no leaf's gradient, so the graph need not be searched for leaves.
    const bool accumulates = arguments.keyword("accumulate_grad") != Py_False;
    sample_backward(arguments.first(), accumulates);
    const bool creates_graph = arguments.positional < 4 || arguments.values[3] != Py_False;
    passes_.push_back({number, py::reinterpret_borrow<py::object>(arguments.first()), creates_graph});
    ++backward_passes;
    phase_ = "in backward";
    temporaries.enter("the backward pass", 0);
    if (temporaries.is_on()) accounting_.attr("hook_custom_nodes")(arguments.first());
    if (recomputer_ && tape_->is_early()) recomputer_.attr("end_log")();
    if (recomputer_ && tape_->is_on() && passes_.size() == 1) {
      tape_->begin_backward();
      if (tape_->is_trying) recomputer_.attr("poll_trial")();
    }
    // Without `model=` the accounting hooks the gradients, except in a followed step, whose reference has
    // found them already.
    if (accumulates && (weights_ ? !skips_gradients_ : !swapper_->engine().is_following()))
      (weights_ ? weights_ : accounting_).attr("hook_gradients")(arguments.first());
  };
  const auto run_pass = [&] {
    return stolen(with_python_errors([&] { return run_backward(proceed).release().ptr(); }));
  };
  return around(begin_pass, run_pass, [&](const py::object& result) {
    const auto is_own = [&](const BackwardPass& pass) { return pass.number == number; };
    passes_.erase(std::remove_if(passes_.begin(), passes_.end(), is_own), passes_.end());
    if (!passes_.empty() || !accounting_) return;
    const OutsideCompiler untraced;
    const OutsideModes unrecorded;
    phase_ = "after backward";
    temporaries.enter("what follows backward, such as the update", 0);
    (weights_ ? weights_ : accounting_).attr("end_backward")();
    const bool had_tape = recomputer_ && std::exchange(tape_->replayer.is_in_backward, false);
    if (!result) parts_.attr("drop_failed_backward")();
    if (!had_tape) return;
    if (tape_->is_trying) recomputer_.attr("check_all_values")();
    tape_->end_round();
    tape_->replayer.finish_checks();
  });
}

py::object Step::checkpoint(py::object recompute) {
  if (!recomputer_ || !is_here()) return recompute;
  const OutsideCompiler untraced;
  return recomputer_.attr("for_second_run")(recompute);
}

void Step::state_dict(py::handle module) {
  const OutsideModes unrecorded;
  if (weights_ && is_here())
    require_active(), weights_.attr("prepare_for_holders")(module.attr(parameters_name_).attr("values")());
}

// In backward an op begins with its layer's unpacking; in forward it ends with its layer's save.
std::tuple<const char*, Address, Address> Step::place(bool op_has_ended) const {
  if (!passes_.empty() && calls_.empty())
    return {phase_, op_has_ended ? restored_ : restoring_.value_or(restored_), 0};
  return {phase_, layer(), std::string_view(phase_) == "in forward" ? left_ : 0};
}

py::dict Step::saved_by_layer() const {
  py::dict peaks;
  for (const auto& [id, each] : layers_)
    each.saved->peak > 0 ? void(peaks[py::int_(id)] = each.saved->peak) : void();
  return peaks;
}

size_t Step::foreign_tensors_on(py::handle storage) const {
  const HandleRef handle = storages_->find(storage);
  return handle ? Storage::of(handle).foreign_tensors()
                : StorageLayout::tensors_on(storages_->layout.storage_impl_of(storage));
}

}  // namespace stepkit::torch
