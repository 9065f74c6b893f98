#include "torch/tape.h"

#include <pybind11/stl.h>

namespace stepkit::torch {
namespace {

constexpr size_t kMostCalls = 250'000, kMostVerdicts = 500'000;
constexpr double kDistrusted = -1;

py::handle or_none(PyObject* object) { return object ? object : Py_None; }

// Batch norm's running statistics change with no new version.
bool is_statistic(py::handle tensor) {
  return !is_true(tensor, attribute().requires_grad) && to_int(py::getattr(tensor, attribute().ndim)) == 1;
}

// What decides where a call saves its dropout mask, or whether a dispatch mode changes its matrix products.
// A call gets a new trial when these change.
int traits_for_mask(py::handle tensor) {
  const py::object shape = stolen(PyObject_GetAttr(tensor.ptr(), attribute().shape.ptr()));
  if (!shape) ignore_error();  // a nested tensor has none
  const bool may_be_broadcast = shape && py::len(shape) == 3 && to_int(PyTuple_GET_ITEM(shape.ptr(), 0)) == 1;
  return 2 * may_be_broadcast + is_true(tensor, attribute().requires_grad);
}

}  // namespace

Tape::Tape(std::shared_ptr<Storages> storages, py::object owner, const py::object& parts)
    : swapper(storages->swapper.shared_from_this()),
      replayer(storages, parts.attr("replays")),
      storages_(std::move(storages)),
      owner_(std::move(owner)),
      is_grad_enabled_(parts.attr("replays").attr("is_grad_enabled")),
      is_tuning_(parts.attr("is_tuning")),
      make_input_(parts.attr("replays").attr("input_type")),
      error_type_(parts.attr("replays").attr("error_type")),
      deferred_type_(parts.attr("deferred_type")),
      unpack_mask_(parts.attr("unpack_mask")),
      is_in_function_(parts.attr("is_in_function")),
      constant_types_(parts.attr("constant_types")),
      obstacles_(parts.attr("obstacles")),
      values_(*storages_, [this](const Value& value) {
        if (!abandon_if_past(value.needed_until)) settle();
      }) {
  // Once a storage is discarded, only its record and the recipes that read it may keep its value alive.
  storages_->on_discard = [this](py::handle storage) { values_.forget(storage); };
}

bool Tape::distrust_suspects() {
  if (replayer.suspects.empty()) return false;
  for (auto at = verdicts_.begin(); at != verdicts_.end();)
    at = at->second.growth < 0 ? ++at : verdicts_.erase(at);
  for (const uint64_t key : std::exchange(replayer.suspects, {})) verdicts_[key] = {kDistrusted};
  return true;
}

bool Tape::begin() {
  if (verdicts_.size() > kMostVerdicts) verdicts_.clear(), values_.tainted.clear();
  may_log_early = false;
  const auto log = std::exchange(is_early_, false) ? values_.log : std::make_shared<budget::CallLog>();
  if (!Swapper::Exclusive(*swapper)->begin_calls(log)) return false;
  values_.log = log;
  logs_last_resorts_ = Swapper::Exclusive(*swapper)->plans().has_refused();
  give_early_recipe();
  return is_logging = true;
}

void Tape::end() {
  early_recipe_.reset();
  values_.end_step();
  node_after_function_ = abandoned_in_op_ = -1;
  is_logging = is_trying = is_early_ = logs_last_resorts_ = replayer.is_in_backward = false;
}

// A deferred tensor may have yet to read what the call is about to write. Among keywords, that can be any.
void Tape::announce_writes(const Role& role, PyObject* args, PyObject* kwargs) {
  const auto given = [&](py::handle name) {
    return or_none(kwargs ? PyDict_GetItem(kwargs, name.ptr()) : nullptr);
  };
  if (role.is_in_place || role.replaces_data || given(inplace_name_).ptr() == Py_True)
    ask("before_write", or_none(PyTuple_GET_SIZE(args) > 0 ? PyTuple_GET_ITEM(args, 0) : kwargs));
  if (const py::handle out = given(out_name_); !out.is_none()) ask("before_write", out);
}

void Tape::log_early(const CallArguments& arguments) {
  const auto needs_gradient = [](PyObject* tensor) { return is_true(tensor, attribute().requires_grad); };
  if (!holds(is_grad_enabled_) ||
      std::none_of(arguments.tensors.begin(), arguments.tensors.end(), needs_gradient))
    return;
  may_log_early = false;
  values_.log = std::make_shared<budget::CallLog>();
  is_logging = is_early_ = true;
}

PyObject* Tape::record(PyObject* function, PyObject* args, PyObject* kwargs) {
  if (swapper->is_entered_by_this_thread()) return PyObject_Call(function, args, kwargs);
  const size_t serial = role_of(function, args, kwargs);
  Role role = roles_[serial];
  if (role.is_last_resort && logs_last_resorts_) role.is_ignored = false, role.can_replay = true;
  py::object completed;
  if (role.drops_arguments)
    kwargs = (completed = ask("complete", py::handle(function), py::handle(args), or_none(kwargs))).ptr();
  if (has_deferred) announce_writes(role, args, kwargs);
  if (role.makes_alias && values_.log && has_type(PyTuple_GET_ITEM(args, 0), api().parameter_type)) {
    py::object alias = checked(PyObject_Call(function, args, kwargs));
    values_.note_alias(PyTuple_GET_ITEM(args, 0), alias);
    return alias.release().ptr();
  }
  const bool may_start_log = may_log_early && (role.is_product || role.is_attention);
  if (role.is_ignored || !(values_.log || role.is_product || may_start_log))
    return PyObject_Call(function, args, kwargs);
  const CallArguments arguments(constant_types_, deferred_type_, args, kwargs);
  if (role.is_product && (has_deferred || !swapper->engine().is_following()) && !arguments.has_deferred) {
    py::object deferred = ask("before_product", py::handle(function), py::handle(args), or_none(kwargs));
    if (!deferred.is_none()) return deferred.release().ptr();
  }
  if (may_start_log) log_early(arguments);
  if (!values_.log || arguments.has_deferred) return PyObject_Call(function, args, kwargs);
  if (is_trying) ask("poll_trial");

  if (role.is_indexed_write && ask("may_write_twice", py::handle(args)).cast<bool>())
    role.is_last_resort = true, role.can_replay = logs_last_resorts_;
  // Among keywords, the tensor that a call writes in place need not be the first.
  const bool escapes = role.escapes || arguments.has(out_name_) || arguments.has(max_norm_name_) ||
                       (role.is_in_place && PyTuple_GET_SIZE(args) == 0);
  RunningCall call;
  const auto is_large_factory = [&] {
    return role.is_factory && logs_last_resorts_ &&
           ask("is_large_factory", py::handle(args), or_none(kwargs)).cast<bool>();
  };
  const bool is_logged = is_logging && !escapes && (!arguments.tensors.empty() || is_large_factory()) &&
                         values_.log->calls.size() < kMostCalls &&
                         ((call.has_gradients = holds(is_grad_enabled_)) || is_logged_in_function(role));
  call.entry.is_last_resort =
      role.is_last_resort || arguments.tensors.empty() || !(call.has_gradients || role.is_library_layer);
  call.is_in_place = role.is_in_place || arguments.has(inplace_name_);
  call.is_attention = role.is_attention;
  call.entry.can_replay =
      role.can_replay && arguments.are_plain && !(role.is_convolution && holds(is_tuning_));
  sight_inputs(call, role, arguments, is_logged, escapes);
  if (is_logged) return run_logged(call, serial, function, args, kwargs, arguments);
  if (call.is_in_place) check_last_resort(call.inputs[0].value), overwrite(call.inputs[0]);
  return PyObject_Call(function, args, kwargs);
}

// Finds the call's inputs, and spoils the values that it may write to unseen.
void Tape::sight_inputs(RunningCall& call, const Role& role, const CallArguments& arguments, bool is_logged,
                        bool escapes) {
  for (PyObject* const tensor : arguments.tensors) {
    const bool is_target = call.is_in_place && tensor == arguments.tensors[0];
    if (!is_logged && !escapes && !is_target && !role.has_statistics) break;
    std::optional<Sighting> seen = values_.sight(tensor);
    if (!seen) {
      // A recipe takes a sparse matrix as a constant, so a write to any may concern it.
      call.entry.can_replay &=
          logs_last_resorts_ && !is_target && ask("is_sparse_constant", py::handle(tensor)).cast<bool>();
      call.entry.is_last_resort = true;
      if (is_target && logs_last_resorts_ && has_recipes()) settle();
      call.is_in_place &= !is_target;
    } else if (escapes || (role.has_statistics && is_statistic(tensor))) {
      // An update's calls, such as `_foreach_add_`, leave weights that later calls may be replayed from.
      if (const ValueRef value = values_.of(*seen); is_logging || value->number >= 0) values_.spoil(*value);
    } else if (!is_target && values_.is_alias(*seen)) {
      call.entry.can_replay = false;
    } else if (is_logged || is_target) {
      ValueRef value = values_.of(*seen);
      call.inputs.push_back({std::move(*seen), std::move(value)});
    }
  }
  call.is_in_place &= !call.inputs.empty();
}

// Whether to log a call that runs without gradients, as those in a custom Function's forward do. A custom
// Function's calls are last resorts, because its native kernels may write unseen, and a trial misses a write
// that changes nothing, such as that of a bias which is still zero.
bool Tape::is_logged_in_function(const Role& role) {
  if (!(logs_last_resorts_ || role.is_library_layer) || !holds(is_in_function_)) return false;
  const int64_t node = to_int(invoke(api().next_node_number));
  if (std::exchange(node_after_function_, node) != node)
    function_start_ = static_cast<int>(values_.log->calls.size());
  return true;
}

// The first call whose replay may read a tensor that is being saved outside any logged call, as a custom
// Function's tensors are just after its forward. kNoCall if no replay may.
int Tape::first_safe_reader() const {
  if (!logs_last_resorts_) return kNoCall;
  const bool is_by_function = to_int(invoke(api().next_node_number)) == node_after_function_;
  return is_by_function ? function_start_ : static_cast<int>(values_.log->calls.size());
}

void Tape::note_saved(py::handle tensor, const HandleRef& handle) {
  RunningCall* const call = running_;
  const int position = call ? call->saves++ : 0;
  if (!values_.log || !handle) return;
  const std::optional<Sighting> seen = values_.sight(tensor);
  if (!seen) return;
  ValueRef& place = values_.place_of(seen->storage);
  if (call && call->is_in_place && call->inputs[0].seen.storage.is(seen->storage)) {
    call->target_handle = handle;
  } else if (call && !place) {
    if (Storage::of(handle).is_state()) return;  // autocast's cache has it, so it cannot be discarded
    const ValueRef value = place = values_.make(*seen);
    value->handle = handle, value->is_saved = true;
    std::optional<budget::Moment> now = swapper->engine().now();
    // Attention saves its queries, keys and values as views of one projection, all of which it has written.
    if (!now || value->bytes < kSmallestOutput || !(call->is_attention || values_.covers(*seen, *value)))
      return;
    call->made.push_back({value, true, position, std::move(*now)});
    if (call->needs_verdict || position == call->verdict.mask_position)
      call->made.back().element_bytes =
          static_cast<int>(to_int(call_method(tensor, attribute().element_size)));
    // A mask is packed at once, since the call's later saves may push it out of memory.
    if (position == call->verdict.mask_position)
      call->packed_mask = PackedMask::of(Storage::of(handle).memory(), call->made.back().element_bytes);
    if (call->is_on_trial) ask("note_hidden", position, seen->storage);
  } else {
    const ValueRef value = values_.of(*seen);
    if (!call) values_.expose(*value, first_safe_reader());
    link(value, handle);
  }
}

size_t Tape::role_of(PyObject* function, PyObject* args, PyObject* kwargs) {
  if (PyObject* const known = PyDict_GetItem(serials_.ptr(), function)) return PyLong_AsSize_t(known);
  const py::object found = ask("role_of", py::handle(function), py::handle(args), or_none(kwargs));
  if (found.is_none()) return 0;  // another library's function: caching would keep it alive
  const auto flags = found.cast<std::array<bool, 17>>();
  roles_.push_back(std::apply([](auto... each) { return Role{each...}; }, flags));
  serials_[function] = roles_.size() - 1;
  return roles_.size() - 1;
}

void Tape::overwrite(const Operand& target) {
  if (target.value->is_watched) ask("check_value", target.value);
  values_.overwrite(target.seen);
}

void Tape::link(const ValueRef& value, const HandleRef& handle) {
  value->handle = handle;
  if (std::exchange(value->is_saved, true)) return;
  if (auto* entry = values_.logged(*value)) entry->buffer = handle->slot.id;
  if (value->is_watched) ask("note_buffer", value, handle->slot.id);
  offer_for_discard(value);
}

// The step's plan, if its call number `call` has this key. Otherwise null.
const budget::CallPlan* Tape::plan_for(size_t call, uint64_t key) const {
  const budget::CallPlan* const plan = swapper->engine().call_plan();
  return plan && call < plan->index->keys.size() && plan->index->keys[call] == key ? plan : nullptr;
}

void Tape::watch(const ValueRef& value, const Sighting& seen, bool may_be_scales) {
  if (!value->is_volatile && !std::exchange(value->is_watched, true))
    ask("watch", value, seen.tensor, seen.storage, may_be_scales);
}

// A native kernel may have filled the value since a last resort made it. Then the last resorts from that call
// on are not replayed, but later calls can still read the value as it is now.
void Tape::check_last_resort(const ValueRef& value) {
  if (value->last_resort < 0 || !value->is_watched || !ask("watch_afresh", value).cast<bool>()) return;
  if (has_recipes()) settle();
  std::vector<budget::CallLog::Entry>& calls = values_.log->calls;
  for (auto call = calls.begin() + value->last_resort; call < calls.end(); ++call) {
    if (call->is_last_resort) call->can_replay = false, verdicts_[call->key] = {kDistrusted};
  }
}

PyObject* Tape::run_logged(RunningCall& call, size_t serial, PyObject* function, PyObject* args,
                           PyObject* kwargs, const CallArguments& arguments) {
  const std::shared_ptr<budget::CallLog> log = values_.log;
  budget::CallLog::Entry& entry = call.entry;
  entry.depth = std::exchange(least_depth_, depth_);
  entry.key =
      mix_hash(log->key, static_cast<int64_t>(4 * serial + 2 * call.has_gradients + call.is_in_place));
  for (const Operand& input : call.inputs) {
    const budget::CallLog::LoggedValue& logged = values_.enter(*input.value, entry.key, -1);
    entry.can_replay &= logged.can_be_read && logged.readable_from != kNoCall;
    entry.is_last_resort |= logged.readable_from >= 0;
    entry.reads.push_back(input.value->number);
    entry.key = mix_hash(entry.key, input.value->number);
    if (roles_[serial].is_random && swapper->device == kCpu)
      entry.key = mix_hash(entry.key, traits_for_mask(input.seen.tensor));
  }
  const bool is_obstructed = std::any_of(obstacles_.begin(), obstacles_.end(), holds);
  entry.can_replay &= !is_obstructed;
  const auto verdict = verdicts_.find(entry.key);
  const bool is_new = verdict == verdicts_.end();
  const auto accept = [&](const Verdict& given) {
    entry.can_replay &= (entry.growth = given.growth) >= 0;
    if (entry.can_replay) call.verdict = given;
    entry.is_last_resort |= given.is_untried;
  };
  if (!is_new) accept(verdict->second);
  is_trying |= is_new && entry.can_replay;
  const bool watches = is_trying && !is_obstructed;
  for (const Operand& input : call.inputs) {
    check_last_resort(input.value);
    if (!entry.is_last_resort) input.value->last_resort = -1;
    if (watches) watch(input.value, input.seen, roles_[serial].is_library_layer);
  }

  const auto needs_recipe = [&] {
    const budget::CallPlan* const plan = plan_for(log->calls.size(), entry.key);
    return is_new || is_early_ || (plan && plan->is_replayed[log->calls.size()]);
  };
  if (entry.can_replay && needs_recipe()) {
    call.recipe = write_recipe(call, roles_[serial], function, arguments);
    entry.can_replay = call.recipe != nullptr;
    if (is_new && !call.recipe) verdicts_[entry.key] = {kDistrusted};
  }
  if ((call.needs_verdict = is_new && call.recipe)) {
    py::list storages;
    for (const Operand& input : call.inputs) storages.append(input.seen.storage);
    call.is_on_trial = ask("begin_trial", call.recipe, storages).cast<bool>();
  }
  if (call.is_in_place) overwrite(call.inputs[0]);

  std::optional<budget::Moment> start = swapper->engine().now();
  running_ = &call;
  py::object result =
      stolen(PyObject_Call(call.recipe ? call.recipe->function.ptr() : function, args, kwargs));
  running_ = nullptr;
  std::optional<budget::Moment> end = swapper->engine().now();
  if (!result || !start || !end || log != values_.log) return result.release().ptr();

  if (call.recipe && !needs_recipe()) call.recipe.reset();
  check_inputs(call);
  find_results(call, result);
  entry.moments.push_back(std::move(*start));
  enter_outputs(call, watches);
  entry.moments.push_back(std::move(*end));
  if (call.needs_verdict) {
    const auto [growth, mask_position, has_own_generator, is_untried] =
        ask("end_trial", call.recipe).cast<std::tuple<double, int, bool, bool>>();
    accept(verdicts_[entry.key] = {growth, mask_position, call.saves, has_own_generator, is_untried});
  }
  if (call.recipe)
    call.recipe->has_own_generator = call.verdict.has_own_generator && call.saves == call.verdict.saves;
  if (!is_early_ && call.verdict.mask_position >= 0 && call.saves == call.verdict.saves) enter_mask(call);
  entry.can_replay &= !is_early_ || log->calls.empty();
  if (call.recipe && entry.can_replay) is_early_ ? keep_early_recipe(call) : keep_recipe(call);
  log->key = mix_hash(entry.key, 2 * entry.outputs + (entry.mask >= 0)) | 1;
  entry.can_replay &= entry.outputs > 0;
  log->calls.push_back(std::move(entry));
  return result.release().ptr();
}

// Spoils each input whose version has changed, although the call's role does not say that it writes there.
void Tape::check_inputs(RunningCall& call) {
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    const Operand& input = call.inputs[i];
    if (!call.is_in_place || input.value != call.inputs[0].value) {
      if (version_of(input.seen.tensor) != input.seen.version) values_.spoil(*input.value);
    }
    call.entry.can_replay &= !input.value->is_volatile;
  }
}

void Tape::find_results(RunningCall& call, py::handle result) {
  if (call.is_in_place) {
    Sighting seen = call.inputs[0].seen;
    seen.version = version_of(seen.tensor);
    const ValueRef value = values_.of(seen);
    if (call.target_handle) value->handle = call.target_handle, value->is_saved = true;
    call.made.push_back({value, false, -1, {}, std::move(seen)});
  }
  int position = -1;
  for_each_leaf(result.ptr(), [&](PyObject* output) {
    if (!is_plain_tensor(output)) return;
    ++position;
    std::optional<Sighting> seen = values_.sight(output);
    if (!seen) return;
    ValueRef& place = values_.place_of(seen->storage);
    if (!place) {
      place = values_.make(*seen);
      if (values_.covers(*seen, *place)) call.made.push_back({place, false, position, {}, std::move(seen)});
      return;
    }
    for (Made& made : call.made) {
      if (made.value != place || !made.is_hidden) continue;
      place->version = seen->version;
      made = {place, false, position, {}, std::move(seen)};
      return;
    }
  });
  std::stable_partition(call.made.begin(), call.made.end(), [](const Made& made) { return made.is_hidden; });
}

void Tape::enter_outputs(RunningCall& call, bool watches) {
  budget::CallLog::Entry& entry = call.entry;
  entry.first_output = static_cast<int>(values_.log->values.size());
  for (Made& made : call.made) {
    Value& value = *made.value;
    budget::CallLog::LoggedValue& logged = values_.enter(value, entry.key, value.place = entry.outputs++);
    logged.can_be_made = !value.is_volatile && value.bytes >= kSmallestOutput;
    if (entry.is_last_resort) value.last_resort = static_cast<int>(values_.log->calls.size());
    if (made.is_hidden) entry.moments.push_back(std::move(made.saved_at));
    if (watches && !made.is_hidden) watch(made.value, *made.seen);
    if (call.recipe) call.recipe->outputs.push_back({made.value, made.is_hidden, made.position, value.bytes});
  }
}

}  // namespace stepkit::torch
