// Writes down each call of PyTorch's that a step makes, and keeps a recipe of those that its plan replays.
// It runs inside a torch function mode. All that is rare or slow is left to Python: see Recomputer in
// stepkit/torch/_budget/recomputer.py.
#include <pybind11/stl.h>
#include <pybind11/typing.h>

#include "torch/call_arguments.h"
#include "torch/live_values.h"

namespace stepkit::torch {
namespace {

// Smaller values are not worth a replay, and some kernels leave them unwritten, as attention does its seed.
constexpr swap::Bytes kSmallestProduct = 65;
constexpr size_t kMostCalls = 250'000, kMostVerdicts = 500'000;
constexpr double kDistrusted = -1;

// As stepkit.torch._budget.roles.Role has them.
struct Role {
  bool is_ignored, escapes, is_in_place, is_random, has_statistics, can_replay, drops_arguments,
      is_convolution;
};

class CallTape {
 public:
  // `owner` is a weak proxy of the Recomputer. `parts` is a stepkit.torch._budget.recomputer.TapeParts.
  CallTape(std::shared_ptr<Swapper> swapper, py::object owner, const py::object& parts)
      : swapper_(std::move(swapper)),
        owner_(std::move(owner)),
        types_{parts.attr("parameter_type"), parts.attr("constant_types")},
        is_grad_enabled_(parts.attr("is_grad_enabled")),
        is_tuning_(parts.attr("is_tuning")),
        make_input_(parts.attr("input_type")),
        obstacles_(parts.attr("obstacles")),
        setting_getters_(parts.attr("setting_getters")),
        values_(*swapper_, parts.attr("device"), parts.attr("version_name"), types_.parameter,
                [this] { ask("settle"); }) {}

  bool has_saved() const { return swapper_->engine().has_saved(); }

  // Returns whether the step's calls are wanted.
  bool begin() {
    if (verdicts_.size() > kMostVerdicts) verdicts_.clear(), values_.tainted.clear();
    values_.log = Swapper::Exclusive(*swapper_)->begin_calls();
    return is_logging = values_.log != nullptr;
  }

  void end() {
    values_.end_step();
    is_logging = is_trying = false;
  }

  // Runs the call. `kwargs` may be null.
  PyObject* record(PyObject* function, PyObject* args, PyObject* kwargs) {
    const size_t serial = role_of(function, args, kwargs);
    const Role role = roles_[serial];
    py::object completed;
    if (role.drops_arguments)
      kwargs = (completed = ask("complete", py::handle(function), py::handle(args), or_none(kwargs))).ptr();
    if (role.is_ignored || !values_.log) return PyObject_Call(function, args, kwargs);
    if (is_trying) ask("poll_trial");

    const CallArguments arguments(types_, args, kwargs);
    const bool escapes = role.escapes || arguments.has(out_name_) || arguments.has(max_norm_name_);
    const bool is_logged = is_logging && !escapes && !arguments.tensors.empty() && holds(is_grad_enabled_) &&
                           values_.log->calls.size() < kMostCalls;
    RunningCall call;
    call.is_in_place = role.is_in_place || arguments.has(inplace_name_);
    call.entry.can_replay =
        role.can_replay && arguments.are_plain && !(role.is_convolution && holds(is_tuning_));
    for (PyObject* const tensor : arguments.tensors) {
      const bool is_target = call.is_in_place && tensor == arguments.tensors[0];
      if (!is_logged && !escapes && !is_target && !role.has_statistics) break;
      std::optional<Sighting> seen = values_.sight(tensor);
      if (!seen) {
        call.entry.can_replay = false;
        call.is_in_place &= !is_target;
      } else if (escapes || (role.has_statistics && is_statistic(tensor))) {
        values_.spoil(*values_.of(*seen));
      } else if (is_logged || is_target) {
        ValueRef value = values_.of(*seen);
        call.inputs.push_back({std::move(*seen), std::move(value)});
      }
    }
    call.is_in_place &= !call.inputs.empty();
    if (is_logged) return run_logged(call, serial, function, args, kwargs, arguments);
    if (call.is_in_place) overwrite(call.inputs[0]);
    return PyObject_Call(function, args, kwargs);
  }

  // Autograd has saved the tensor in forward. `handle` is null if it stays where it is.
  void note_saved(py::handle tensor, const HandleRef& handle) {
    RunningCall* const call = running_;
    const int position = call ? call->saves++ : 0;
    if (!values_.log || !handle) return;
    const std::optional<Sighting> seen = values_.sight(tensor);
    if (!seen) return;
    ValueRef& place = values_.place_of(seen->storage);
    if (call && call->is_in_place && call->inputs[0].seen.storage.is(seen->storage)) {
      call->target_handle = handle;
    } else if (call && !place) {
      const ValueRef value = place = values_.make(*seen);
      value->handle = handle, value->is_saved = true;
      std::optional<swap::Moment> now = swapper_->engine().now();
      if (!now || value->bytes < kSmallestProduct || !values_.covers(*seen, *value)) return;
      call->made.push_back({value, true, position, std::move(*now)});
      if (call->is_on_trial) ask("note_hidden", position, seen->storage);
    } else {
      const ValueRef value = values_.of(*seen);
      if (!call) values_.expose(*value);
      link(value, handle);
    }
  }

  // Comes before a write that will not be seen.
  void before_write(const py::iterable& tensors) {
    for (const py::handle tensor : tensors) {
      if (const std::optional<Sighting> seen = values_.sight(tensor)) values_.overwrite(*seen);
    }
  }

  void taint(Value& value) {
    values_.tainted.insert(value.key);
    value.round = values_.round;
    values_.spoil(value);
  }

  // These calls are never replayed again, and all others are tried afresh.
  void distrust(const std::vector<uint64_t>& keys) {
    for (auto at = verdicts_.begin(); at != verdicts_.end();)
      at = at->second < 0 ? ++at : verdicts_.erase(at);
    for (const uint64_t key : keys) verdicts_[key] = kDistrusted;
  }

  void end_round() { ++values_.round; }
  bool has_recipes() const { return !any_recipe_.expired(); }

  void drop_recipes() {
    values_.drop_recipes();
    for (const HandleRef& handle : swapper_->handles()) {
      if (handle && !handle->slot.sample) const py::object last = std::move(handle->slot.value);
    }
  }

  bool is_logging = false;
  bool is_trying = false;  // the step has made a call that no earlier one made at that point

 private:
  struct Operand {
    Sighting seen;
    ValueRef value;
  };
  struct Made {
    ValueRef value;
    bool is_hidden;
    int position;
    swap::Moment saved_at{};
    std::optional<Sighting> seen{};  // unless it is hidden
  };
  struct RunningCall {
    swap::CallLog::Entry entry;
    std::vector<Operand> inputs;
    std::vector<Made> made;
    std::shared_ptr<Recipe> recipe;
    HandleRef target_handle;  // if it saves what it writes in place
    bool is_in_place = false, is_on_trial = false;
    int saves = 0;
  };

  template <class... Details>
  py::object ask(const char* method, const Details&... details) {
    const OutsideCompiler untraced;
    return owner_.attr(method)(details...);
  }
  static py::handle or_none(PyObject* object) { return object ? object : Py_None; }
  static bool holds(py::handle condition) {
    return PyObject_IsTrue(checked(PyObject_CallNoArgs(condition.ptr())).ptr());
  }
  static py::object call_method(py::handle object, const py::str& name) {
    return StorageContext::call(object, name);
  }

  size_t role_of(PyObject* function, PyObject* args, PyObject* kwargs) {
    if (PyObject* const known = PyDict_GetItem(serials_.ptr(), function)) return PyLong_AsSize_t(known);
    const py::object found = ask("role_of", py::handle(function), py::handle(args), or_none(kwargs));
    if (found.is_none()) return 0;  // and it is not kept alive
    const auto flags = found.cast<std::array<bool, 8>>();
    roles_.push_back({flags[0], flags[1], flags[2], flags[3], flags[4], flags[5], flags[6], flags[7]});
    serials_[function] = roles_.size() - 1;
    return roles_.size() - 1;
  }

  // Batch norm's running statistics change with no new version.
  bool is_statistic(py::handle tensor) const {
    return py::getattr(tensor, grad_name_).ptr() == Py_False &&
           py::getattr(tensor, rank_name_).cast<int>() == 1;
  }

  void overwrite(const Operand& target) {
    if (target.value->is_watched) ask("check_value", target.value);
    values_.overwrite(target.seen);
  }

  void link(const ValueRef& value, const HandleRef& handle) {
    value->handle = handle;
    if (std::exchange(value->is_saved, true)) return;
    if (auto* entry = values_.logged(*value)) entry->buffer = handle->slot.id;
    if (value->is_watched) ask("note_handle", value, handle);
    offer_for_discard(value);
  }

  static void offer_for_discard(const ValueRef& value) {
    const HandleRef handle = value->handle.lock();
    if (handle && value->recipe && value->discards_left > 0) handle->slot.value = py::cast(value);
  }

  // The plan, if it knows the next call by this key.
  const swap::CallPlan* plan_for(size_t call, uint64_t key) const {
    const swap::CallPlan* const plan = swapper_->engine().call_plan();
    return plan && call < plan->index->keys.size() && plan->index->keys[call] == key ? plan : nullptr;
  }

  void watch(const ValueRef& value, const Sighting& seen) {
    if (!value->is_volatile && !std::exchange(value->is_watched, true))
      ask("watch", value, seen.tensor, seen.storage);
  }

  PyObject* run_logged(RunningCall& call, size_t serial, PyObject* function, PyObject* args, PyObject* kwargs,
                       const CallArguments& arguments) {
    const std::shared_ptr<swap::CallLog> log = values_.log;
    swap::CallLog::Entry& entry = call.entry;
    entry.key = mix_hash(log->key, static_cast<int64_t>(2 * serial + call.is_in_place));
    for (const Operand& input : call.inputs) {
      entry.can_replay &= values_.enter(*input.value, entry.key, -1).can_be_read;
      entry.reads.push_back(input.value->number);
      entry.key = mix_hash(entry.key, input.value->number);
    }
    const bool is_obstructed = std::any_of(obstacles_.begin(), obstacles_.end(), holds);
    entry.can_replay &= !is_obstructed;
    const auto verdict = verdicts_.find(entry.key);
    const bool is_new = verdict == verdicts_.end();
    if (!is_new) entry.can_replay &= (entry.growth = verdict->second) >= 0;
    is_trying |= is_new && entry.can_replay;
    const bool watches = is_trying && !is_obstructed;
    for (const Operand& input : call.inputs) watches ? watch(input.value, input.seen) : void();

    const swap::CallPlan* const plan = plan_for(log->calls.size(), entry.key);
    if (entry.can_replay && (is_new || (plan && plan->is_replayed[log->calls.size()]))) {
      call.recipe = write_recipe(call, roles_[serial], function, arguments);
      entry.can_replay = call.recipe != nullptr;
      if (is_new && !call.recipe) verdicts_[entry.key] = kDistrusted;
    }
    const bool needs_verdict = is_new && call.recipe;
    if (needs_verdict) {
      py::list storages;
      for (const Operand& input : call.inputs) storages.append(input.seen.storage);
      call.is_on_trial = ask("begin_trial", call.recipe, storages).cast<bool>();
    }
    if (call.is_in_place) overwrite(call.inputs[0]);

    std::optional<swap::Moment> start = swapper_->engine().now();
    running_ = &call;
    py::object result = stolen(PyObject_Call(function, args, kwargs));
    running_ = nullptr;
    std::optional<swap::Moment> end = swapper_->engine().now();
    if (!result || !start || !end || log != values_.log) return result.release().ptr();

    check_inputs(call);
    find_outputs(call, result);
    entry.moments.push_back(std::move(*start));
    enter_products(call, watches);
    entry.moments.push_back(std::move(*end));
    if (needs_verdict) {
      verdicts_[entry.key] = entry.growth = ask("end_trial", call.recipe).cast<double>();
      entry.can_replay &= entry.growth >= 0;
    }
    if (call.recipe && entry.can_replay) keep_recipe(call);
    log->key = mix_hash(entry.key, entry.products) | 1;
    entry.can_replay &= entry.products > 0;
    log->calls.push_back(std::move(entry));
    return result.release().ptr();
  }

  // A write that the call's name did not announce is found afterwards.
  void check_inputs(RunningCall& call) {
    for (size_t i = 0; i < call.inputs.size(); ++i) {
      const Operand& input = call.inputs[i];
      if (!call.is_in_place || input.value != call.inputs[0].value) {
        if (values_.version_of(input.seen.tensor) != input.seen.version) values_.spoil(*input.value);
      }
      call.entry.can_replay &= !input.value->is_volatile;
    }
  }

  void find_outputs(RunningCall& call, py::handle result) {
    if (call.is_in_place) {
      Sighting seen = call.inputs[0].seen;
      seen.version = values_.version_of(seen.tensor);
      const ValueRef value = values_.of(seen);
      if (call.target_handle) value->handle = call.target_handle, value->is_saved = true;
      call.made.push_back({value, false, -1, {}, std::move(seen)});
    }
    int position = -1;
    for_each_leaf(result.ptr(), [&](PyObject* output) {
      if (!CallArguments::is_plain_tensor(types_, output)) return;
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
    std::stable_partition(call.made.begin(), call.made.end(),
                          [](const Made& made) { return made.is_hidden; });
  }

  void enter_products(RunningCall& call, bool watches) {
    swap::CallLog::Entry& entry = call.entry;
    entry.first_product = static_cast<int>(values_.log->values.size());
    for (Made& made : call.made) {
      Value& value = *made.value;
      swap::CallLog::Value& logged = values_.enter(value, entry.key, value.place = entry.products++);
      logged.can_be_made = !value.is_volatile && value.bytes >= kSmallestProduct;
      if (made.is_hidden) entry.moments.push_back(std::move(made.saved_at));
      if (watches && !made.is_hidden) watch(made.value, *made.seen);
      if (call.recipe)
        call.recipe->products.push_back({made.value, made.is_hidden, made.position, value.bytes});
    }
  }

  // All but the pins and the products. Null if an input cannot be described.
  std::shared_ptr<Recipe> write_recipe(const RunningCall& call, const Role& role, py::handle function,
                                       const CallArguments& arguments) try {
    const auto recipe = std::make_shared<Recipe>();
    for (const Operand& input : call.inputs) {
      const py::handle t = input.seen.tensor;
      if (call_method(t, conj_name_).ptr() == Py_True || call_method(t, neg_name_).ptr() == Py_True)
        return nullptr;
      const py::tuple layout = py::make_tuple(py::getattr(t, dtype_name_), py::getattr(t, grad_name_),
                                              call_method(t, offset_name_), py::getattr(t, shape_name_),
                                              call_method(t, stride_name_));
      recipe->inputs.push_back({input.value, py::none(), layout});
    }
    std::tie(recipe->args, recipe->kwargs) = arguments.without_tensors([&](PyObject* tensor) -> py::object {
      for (size_t i = 0; i < call.inputs.size(); ++i) {
        if (call.inputs[i].seen.tensor.ptr() != tensor) continue;
        while (input_stand_ins_.size() <= i) input_stand_ins_.push_back(make_input_(input_stand_ins_.size()));
        return input_stand_ins_[i];
      }
      return ask("copy_statistic", py::handle(tensor));
    });
    py::tuple settings(setting_getters_.size());
    for (size_t i = 0; i < settings.size(); ++i)
      settings[i] = checked(PyObject_CallNoArgs(PyTuple_GET_ITEM(setting_getters_.ptr(), i)));
    if (!settings_ || !settings.equal(settings_)) settings_ = settings;
    recipe->settings = settings_;
    recipe->function = py::reinterpret_borrow<py::object>(function);
    recipe->generator_state = role.is_random ? ask("generator_state") : py::none();
    recipe->is_in_place = call.is_in_place;
    recipe->key = call.entry.key;
    recipe->order = ++recipes_;
    return recipe;
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    return nullptr;  // a nested tensor has no strides
  }

  // Pins the inputs that have no recipe, and gives this one to the products that the plan recomputes.
  void keep_recipe(RunningCall& call) {
    const size_t number = values_.log->calls.size();
    const swap::CallPlan* plan = plan_for(number, call.entry.key);
    if (!plan || !plan->is_replayed[number] || (call.is_in_place && !call.inputs[0].value->recipe)) return;
    for (size_t i = 0; i < call.inputs.size(); ++i) {
      Value& value = *call.inputs[i].value;
      value.has_readers = true;
      if (value.recipe) continue;
      py::object& pin = call.recipe->inputs[i].pin;
      if (value.pin && !(pin = value.pin()).is_none()) continue;
      const Sighting& seen = call.inputs[i].seen;
      const auto at = static_cast<size_t>(value.number);
      const bool stays = value.bytes < kSmallestProduct ||
                         (at < plan->index->is_lasting.size() && plan->index->is_lasting[at]);
      pin = ask("pin", seen.tensor, seen.storage, swapper_->find(seen.storage), stays);
      value.pin = py::weakref(pin);
      values_.logged(value)->is_pinned = true;
      if (const HandleRef handle = swapper_->find(seen.storage))
        values_.logged(value)->buffer = handle->slot.id;
      if (!(plan = plan_for(number, call.entry.key))) return;  // Python has run
    }
    call.recipe->growth = call.entry.growth;
    call.recipe->alive = any_recipe_.lock();
    if (!call.recipe->alive) any_recipe_ = call.recipe->alive = std::make_shared<char>();
    for (const Made& made : call.made) {
      const auto at = static_cast<size_t>(made.value->number);
      if (at >= plan->is_recomputed.size() || !plan->is_recomputed[at] ||
          !values_.logged(*made.value)->can_be_made)
        continue;
      made.value->recipe = call.recipe;
      made.value->discards_left = plan->discards[at];
      offer_for_discard(made.value);
    }
  }

  const std::shared_ptr<Swapper> swapper_;
  const py::object owner_;
  const CallArguments::Types types_;
  const py::object is_grad_enabled_, is_tuning_, make_input_;
  const py::tuple obstacles_, setting_getters_;
  LiveValues values_;
  py::dict serials_;  // by function: its place in `roles_`
  std::vector<Role> roles_{
      {false, true, false, false, false, false, false, false}};  // the first is of foreign functions
  std::unordered_map<uint64_t, double> verdicts_;                // by key: the growth of a replay
  std::vector<py::object> input_stand_ins_;
  py::object settings_;
  std::weak_ptr<char> any_recipe_;
  int64_t recipes_ = 0;
  static inline thread_local RunningCall* running_ = nullptr;
  const py::str out_name_ = interned("out"), max_norm_name_ = interned("max_norm"),
                inplace_name_ = interned("inplace"), grad_name_ = interned("requires_grad"),
                rank_name_ = interned("ndim"), dtype_name_ = interned("dtype"),
                shape_name_ = interned("shape"), offset_name_ = interned("storage_offset"),
                stride_name_ = interned("stride"), conj_name_ = interned("is_conj"),
                neg_name_ = interned("is_neg");
};

}  // namespace

void bind_call_tape(py::module_& module) {
  py::class_<Value, ValueRef> value(module, "Value", py::module_local());
  py::class_<Recipe, std::shared_ptr<Recipe>>(module, "Recipe", py::module_local())
      .def_readonly("function", &Recipe::function)
      .def_readonly("args", &Recipe::args)
      .def_readonly("kwargs", &Recipe::kwargs)
      .def_readonly("settings", &Recipe::settings)
      .def_readonly("generator_state", &Recipe::generator_state)
      .def_readonly("is_in_place", &Recipe::is_in_place)
      .def_readonly("order", &Recipe::order)
      .def_readonly("key", &Recipe::key)
      .def_readonly("growth", &Recipe::growth)
      .def("inputs",
           [](const Recipe& self) {
             std::vector<std::tuple<ValueRef, py::typing::Optional<py::object>, py::object>> all;
             for (const Recipe::Input& input : self.inputs)
               all.emplace_back(input.value, input.pin, input.layout);
             return all;
           })
      .def("products", [](const Recipe& self) {
        std::vector<std::tuple<std::optional<ValueRef>, bool, int, swap::Bytes>> all;
        for (const Recipe::Product& p : self.products)
          all.emplace_back(p.value.lock(), p.is_hidden, p.position, p.bytes);
        return all;
      });
  value.def_readonly("bytes", &Value::bytes)
      .def_readonly("place", &Value::place)
      .def_readwrite("discards_left", &Value::discards_left)
      .def_readwrite("is_watched", &Value::is_watched)
      .def_property_readonly("recipe", [](const Value& self) { return std::optional(self.recipe); })
      .def_property_readonly("handle", [](const Value& self) {
        return std::optional(self.is_saved ? self.handle.lock() : nullptr);
      });
  py::class_<CallTape, std::shared_ptr<CallTape>>(module, "CallTape", py::module_local())
      .def(py::init<std::shared_ptr<Swapper>, py::object, py::object>(), "swapper"_a, "owner"_a, "parts"_a)
      .def("recorder",
           [](const std::shared_ptr<CallTape>& self) {
             return callable([self](const Arguments& given) {
               if (given.positional != 3 || !PyTuple_Check(given.values[1]))
                 throw py::type_error("expected a function, a tuple, and a dict or None");
               PyObject* const kwargs = PyDict_Check(given.values[2]) ? given.values[2] : nullptr;
               return self->record(given.values[0], given.values[1], kwargs);
             });
           })
      .def_readwrite("is_logging", &CallTape::is_logging)
      .def_readonly("is_trying", &CallTape::is_trying)
      .def("has_saved", &CallTape::has_saved)
      .def("has_recipes", &CallTape::has_recipes)
      .def("begin", &CallTape::begin)
      .def("end", &CallTape::end)
      .def("end_round", &CallTape::end_round)
      .def(
          "note_saved",
          [](CallTape& self, py::handle tensor, std::optional<HandleRef> handle) {
            self.note_saved(tensor, handle.value_or(nullptr));
          },
          "tensor"_a, "handle"_a)
      .def("before_write", &CallTape::before_write, "tensors"_a)
      .def("taint", &CallTape::taint, "value"_a)
      .def("distrust", &CallTape::distrust, "keys"_a)
      .def("drop_recipes", &CallTape::drop_recipes);
}

}  // namespace stepkit::torch
