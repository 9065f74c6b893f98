#include "torch/replayer.h"

#include <map>

#include "torch/call_arguments.h"

namespace stepkit::torch {
namespace {

constexpr const char* kOtherBits =
    "its replay gave other bits: something wrote to it or to its inputs in a way that PyTorch does not "
    "count, autocast had cached a weight that has changed since, another thread drew from the same random "
    "generator, or a kernel is not deterministic";

constexpr const char* kAbandoned =
    "its graph was kept past backward or the end of its step, and the weights or inputs have changed since. "
    "To keep such a graph, leave out swap=False";

std::string name_of(const Recipe& recipe) {
  return py::str(py::getattr(recipe.function, "__name__", recipe.function));
}

// Null unless autograd has saved the value.
HandleRef saved_handle(const Value& value) { return value.is_saved ? value.handle.lock() : nullptr; }
bool is_discarded(const HandleRef& handle) { return handle && Storage::of(handle).checksum; }

}  // namespace

// Sets up autograd for replays. A call has gradients on if its first run had, since that picks kernels. The
// program's modes, transforms and hooks see nothing.
class Replayer::Scope {
 public:
  explicit Scope(Replayer& owner)
      : owner_(owner),
        untransformed_(invoke(owner.storages_->without_transforms)),
        unusual_(holds(owner.is_unusual_) ? std::make_unique<PythonBlock>(owner.parts_.attr("usual_autograd"))
                                          : nullptr),
        grad_mode_(owner.set_grad_enabled_, invoke(owner.is_grad_enabled_)),
        cache_(owner.set_cache_enabled_, invoke(owner.is_cache_enabled_)),
        found_(owner.read_settings()),
        now_(found_) {
    invoke(owner.set_grad_enabled_, py::bool_(true));
    invoke(owner.set_cache_enabled_, py::bool_(false));
    static const py::handle pack = callable(on_pack).release();
    invoke(owner.push_hooks_, pack, pack);  // nothing is ever unpacked
    hooks_.emplace(owner.pop_hooks_);
    outer_ = std::exchange(innermost_, this);
  }
  ~Scope() { innermost_ = outer_; }

  void use_settings(const py::object& wanted) {
    if (wanted.is_none() || wanted.is(now_) || wanted.equal(now_)) return;
    changes_.reset();
    now_ = found_;
    if (!wanted.equal(found_)) changes_.emplace(owner_.parts_.attr("change_settings"), found_, wanted);
    now_ = wanted;
  }

  // The exception that stops a replayed call once it has saved all the wanted tensors.
  static py::handle enough() {
    static const py::handle type = PyErr_NewException("stepkit._core.Enough", nullptr, nullptr);
    return type;
  }

  const OnSave* on_save = nullptr;
  int saves = 0, last_save = -1;

 private:
  static PyObject* on_pack(const Arguments& arguments) {
    Scope& self = *innermost_;
    if (self.on_save) (*self.on_save)(self.saves, arguments.first());
    if (self.saves++ != self.last_save) return none();
    PyErr_SetNone(enough().ptr());
    return nullptr;
  }

  static inline thread_local Scope* innermost_ = nullptr;
  Replayer& owner_;
  const OutsideModes unrecorded_;
  const Entered untransformed_;
  const std::unique_ptr<PythonBlock> unusual_;
  const Undo grad_mode_, cache_;
  std::optional<Undo> hooks_;
  const py::object found_;
  py::object now_;
  std::optional<PythonBlock> changes_;
  Scope* outer_ = nullptr;
};

class Replayer::Burst {
 public:
  Burst(Replayer& owner, const ValueRef& wanted)
      : owner_(owner), storages_(*owner.storages_), is_abandoned_(wanted->is_abandoned) {
    for (std::vector<ValueRef> absent{wanted}; !absent.empty();) {
      const ValueRef value = std::move(absent.back());
      absent.pop_back();
      if (!value->recipe) fail_by_change("an earlier replay that it depends on has failed");
      const auto [place, is_new] = replays_.try_emplace(value->recipe->order, Replay{value->recipe});
      Replay& replay = place->second;
      replay.last_output = std::max(replay.last_output, static_cast<size_t>(value->place));
      if (!is_new) continue;
      for (const Recipe::Input& input : replay.recipe->inputs) {
        const HandleRef handle = input.held ? input.held->handle() : saved_handle(*input.value);
        if (is_discarded(replay.sources.emplace_back(handle))) absent.push_back(Storage::of(handle).value);
        if (!handle && !input.held) ++temporaries_[absent.emplace_back(input.value).get()].readers;
      }
    }
  }

  void run(std::vector<uint64_t>& keys) {
    Bytes later = 0;
    for (const auto& [order, replay] : replays_) later += replay.bytes();
    Scope scope(owner_);
    for (auto& [order, replay] : replays_) {
      keys.push_back(replay.recipe->key);
      for (auto& [value, storage] : make_outputs(scope, replay, later -= replay.bytes()))
        hand_over(*value, std::move(storage));
    }
  }

 private:
  struct Replay {
    std::shared_ptr<Recipe> recipe;
    std::vector<HandleRef> sources{};  // by input; null for a temporary, and for what stays where it is
    size_t last_output = 0;            // the index of the last output that the burst needs

    Bytes bytes(double least_growth = 1) const {
      Bytes sum = 0;
      for (const Recipe::Output& output : recipe->outputs) sum += output.bytes;
      return static_cast<Bytes>(std::max(recipe->growth, least_growth) * static_cast<double>(sum));
    }
  };
  struct Temporary {
    int readers = 0;  // replays that have yet to read it
    py::object storage;
  };
  using Outputs = std::vector<std::pair<ValueRef, py::object>>;

  void fail_by_change(const std::string& cause) const { owner_.fail(is_abandoned_ ? kAbandoned : cause); }

  // Whether the call writes in place to a temporary that no later replay reads, and so needs no copy of it.
  bool writes_over_temporary(const Replay& replay) const {
    if (!replay.recipe->is_in_place || replay.sources[0]) return false;
    const auto found = temporaries_.find(replay.recipe->inputs[0].value.get());
    return found != temporaries_.end() && found->second.readers == 1;
  }

  std::vector<py::object> fetch_inputs(const Replay& replay, Bytes later) {
    const Recipe& recipe = *replay.recipe;
    std::vector<budget::Use> uses;
    for (const HandleRef& handle : replay.sources) handle ? uses.push_back({handle->slot.id, false}) : void();
    std::vector<py::object> inputs, in_other_streams;
    bool is_first_shared = true;
    {
      const Swapper::Exclusive engine(storages_.swapper);
      engine->prepare_replay(uses, writes_over_temporary(replay) ? replay.bytes(0) : replay.bytes(), later);
      for (const HandleRef& handle : replay.sources) {
        inputs.push_back(handle ? Storage::of(handle).object : py::object());
        if (handle && storages_.swapper.is_in_other_stream(handle->slot.id))
          in_other_streams.push_back(inputs.back());
      }
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      const Recipe::Input& input = recipe.inputs[i];
      if (!inputs[i] && input.held) {
        inputs[i] = storage_of(input.held->tensor());
        if (storages_.swapper.device != kCpu) in_other_streams.push_back(inputs[i]);
      } else if (!inputs[i]) {
        Temporary& temporary = temporaries_.at(input.value.get());
        inputs[i] = --temporary.readers > 0 ? temporary.storage : std::move(temporary.storage);
        if (input.value == recipe.inputs[0].value) is_first_shared = temporary.readers > 0;
      }
      if (storages_.layout.memory_of(inputs[i]).bytes != input.value->bytes ||
          (input.held && input.held->has_changed()))
        fail_by_change("an input of " + name_of(recipe) + " was changed where that could not be seen");
    }
    for (const py::object& storage : in_other_streams)
      storages_.memory.attr("keep_for_current_stream")(storage);
    if (recipe.is_in_place && is_first_shared) {
      const py::object shared = inputs[0], own = call_method(shared, attribute().clone);
      for (py::object& input : inputs) input = input.is(shared) ? own : input;
    }
    return inputs;
  }

  Outputs make_outputs(Scope& scope, const Replay& replay, Bytes later) {
    const Recipe& recipe = *replay.recipe;
    const Recipe::Output& last = recipe.outputs[replay.last_output];
    std::vector<const Recipe::Output*> wanted;
    Outputs made;
    for (const Recipe::Output& output : recipe.outputs) {
      ValueRef value = output.value.lock();
      if (value && (temporaries_.count(value.get()) || is_discarded(saved_handle(*value))))
        wanted.push_back(&output), made.emplace_back(std::move(value), py::object());
      if (&output == &last && last.is_hidden) break;
    }
    const auto take = [&](bool is_hidden, int position, py::handle tensor) {
      for (size_t i = 0; i < wanted.size(); ++i) {
        if (wanted[i]->is_hidden == is_hidden && wanted[i]->position == position)
          made[i].second = storage_of(tensor);
      }
    };
    const std::vector<py::object> inputs = fetch_inputs(replay, later);
    try {
      const auto on_save = [&](int position, py::handle tensor) { take(true, position, tensor); };
      const py::object results =
          owner_.run(scope, recipe, inputs, on_save, last.is_hidden ? last.position : -1);
      int position = recipe.is_in_place ? -1 : 0;
      for (const py::handle result : results ? results : py::list()) take(false, position++, result);
    } catch (const py::error_already_set& error) {
      if (!error.matches(PyExc_Exception) || error.matches(PyExc_MemoryError) ||
          error.matches(storages_.swapper.out_of_memory))
        throw;
      owner_.fail("the replay of " + name_of(recipe) + " raised " + std::string(py::repr(error.value())),
                  &error);
    }
    for (const auto& [value, storage] : made) {
      if (!storage || storages_.layout.memory_of(storage).bytes != value->bytes)
        owner_.fail("the replay of " + name_of(recipe) + " made other tensors than its first run");
    }
    return made;
  }

  void hand_over(Value& value, py::object storage) {
    const HandleRef handle = saved_handle(value);
    if (!is_discarded(handle)) return void(temporaries_[&value].storage = std::move(storage));
    // The memory is taken from the new storage, so that must be PyTorch's own, and have no tensor left on it.
    void* const made = storages_.layout.storage_impl_of(storage);
    if (StorageLayout::tensors_on(made) > 0 || !storages_.layout.memory_at(made).is_allocator_s_own())
      storage = call_method(storage, attribute().clone);
    Storage& record = Storage::of(handle);
    ValueRef spent;  // outlives the engine's lock, since dropping a recipe can remove buffers
    const Swapper::Exclusive engine(storages_.swapper);
    if (!storages_.checks.compare(*record.checksum, storages_.layout.memory_of(storage)))
      fail_by_change(kOtherBits);
    engine->refill(record.id);
    record.receive(storage);
    record.checksum.reset();
    if (--value.discards_left <= 0) spent = std::move(record.value);
  }

  Replayer& owner_;
  Storages& storages_;
  const bool is_abandoned_;
  std::map<int64_t, Replay> replays_;  // in the order of their first runs
  std::unordered_map<const Value*, Temporary> temporaries_;
};

Replayer::Replayer(std::shared_ptr<Storages> storages, const py::object& parts)
    : storages_(std::move(storages)),
      parts_(parts),
      error_type_(parts.attr("error_type")),
      input_type_(parts.attr("input_type")),
      statistic_type_(parts.attr("statistic_type")),
      is_unusual_(parts.attr("is_autograd_unusual")),
      is_grad_enabled_(parts.attr("is_grad_enabled")),
      set_grad_enabled_(parts.attr("set_grad_enabled")),
      is_cache_enabled_(parts.attr("is_autocast_cache_enabled")),
      set_cache_enabled_(parts.attr("set_autocast_cache_enabled")),
      push_hooks_(parts.attr("push_hooks")),
      pop_hooks_(parts.attr("pop_hooks")),
      empty_(parts.attr("empty")),
      setting_getters_(parts.attr("setting_getters")) {
  Scope::enough();  // Python cannot make the class later, while an error is being raised
}

py::object Replayer::read_settings() {
  py::tuple settings(setting_getters_.size());
  for (size_t i = 0; i < settings.size(); ++i)
    settings[i] = invoke(PyTuple_GET_ITEM(setting_getters_.ptr(), i));
  return settings_ && settings.equal(settings_) ? settings_ : settings_ = std::move(settings);
}

void Replayer::fail(const std::string& cause, const py::error_already_set* reason) const {
  const py::object error = error_type_(cause);
  if (reason) PyException_SetCause(error.ptr(), reason->value().inc_ref().ptr());
  PyErr_SetObject(error_type_.ptr(), error.ptr());
  throw py::error_already_set();
}

py::object Replayer::filled(py::handle pattern, const std::vector<py::object>& tensors) const {
  if (has_type(pattern, input_type_))
    return tensors.at(static_cast<size_t>(to_int(PyTuple_GET_ITEM(pattern.ptr(), 0))));
  if (has_type(pattern, statistic_type_)) return call_method(pattern.attr("tensor"), attribute().clone);
  if (!is_sequence(pattern.ptr())) return py::reinterpret_borrow<py::object>(pattern);
  py::tuple items(PySequence_Fast_GET_SIZE(pattern.ptr()));
  for (size_t i = 0; i < items.size(); ++i)
    items[i] = filled(PySequence_Fast_ITEMS(pattern.ptr())[i], tensors);
  return PyList_CheckExact(pattern.ptr()) ? py::object(py::list(items)) : items;
}

py::object Replayer::run(Scope& scope, const Recipe& recipe, const std::vector<py::object>& inputs,
                         const OnSave& on_save, int last_save, py::object trial_mode) {
  std::vector<py::object> tensors;
  for (size_t i = 0; i < inputs.size(); ++i) {
    PyObject** const layout = PySequence_Fast_ITEMS(recipe.inputs[i].layout.ptr());
    const auto part = [&](int place) { return py::handle(layout[place]); };
    py::object tensor =
        call_method(invoke(empty_, part(0)), attribute().set_, inputs[i], part(2), part(3), part(4));
    if (layout[1] == Py_True && recipe.is_in_place && i == 0) {
      parts_.attr("make_writable")(tensor);
    } else if (layout[1] == Py_True) {
      call_method(tensor, attribute().requires_grad_);
    }
    tensors.push_back(std::move(tensor));
  }
  const py::object args = filled(recipe.args, tensors);
  py::dict kwargs;
  for (const auto& [name, pattern] : py::reinterpret_borrow<py::dict>(recipe.kwargs))
    kwargs[name] = filled(pattern, tensors);

  scope.use_settings(recipe.settings);
  std::optional<Undo> grad_mode, generator_state;
  if (!recipe.has_gradients) {
    grad_mode.emplace(set_grad_enabled_, py::bool_(true));
    invoke(set_grad_enabled_, py::bool_(false));
  }
  py::object mode = std::move(trial_mode);
  if (recipe.mask_bytes > 0) {
    mode = parts_.attr("known_mask")(tensors.back(), recipe.mask_bytes);
  } else if (mode.is_none() && recipe.has_own_generator && !recipe.generator_state.is_none()) {
    mode = parts_.attr("own_generator")(recipe.generator_state);
  } else if (mode.is_none() && !recipe.generator_state.is_none()) {
    const py::object generator = parts_.attr("generator")(), set_state = generator.attr("set_state");
    generator_state.emplace(set_state, generator.attr("get_state")());
    set_state(recipe.generator_state);
  }
  const Entered with_modes(mode.is_none() ? py::object() : parts_.attr("with_dispatch_modes")());
  std::optional<Undo> under_mode;
  if (!mode.is_none()) {
    py::object pop = parts_.attr("pop_dispatch_mode");
    invoke(parts_.attr("push_dispatch_mode"), mode);
    under_mode.emplace(std::move(pop), py::none());
  }
  scope.on_save = &on_save, scope.saves = 0, scope.last_save = last_save;
  const py::object result = stolen(PyObject_Call(recipe.function.ptr(), args.ptr(), kwargs.ptr()));
  scope.on_save = nullptr, scope.last_save = -1;
  if (!result && !PyErr_ExceptionMatches(Scope::enough().ptr())) throw py::error_already_set();
  if (!result) return PyErr_Clear(), py::object();
  py::list results;
  if (recipe.is_in_place) results.append(tensors[0]);
  for_each_leaf(result.ptr(), [&](PyObject* leaf) { is_plain_tensor(leaf) ? results.append(leaf) : void(); });
  return std::move(results);
}

py::list Replayer::try_out(const Recipe& recipe, const std::vector<py::object>& inputs, const OnSave& on_save,
                           py::object mode) {
  Scope scope(*this);
  return run(scope, recipe, inputs, on_save, -1, std::move(mode));
}

void Replayer::recompute(const HandleRef& handle, bool before_op) {
  Swapper& swapper = storages_->swapper;
  if (!mutex_.try_lock()) swapper.while_waiting([this] { mutex_.lock(); });
  const std::lock_guard lock(mutex_, std::adopt_lock);
  if (!is_discarded(handle)) return;  // another thread has made it
  std::vector<uint64_t> keys;
  std::exception_ptr failure;
  has_unchecked_abandoned_ |= swapper.device != kCpu && Storage::of(handle).value->is_abandoned;
  Swapper::Exclusive(*handle->swapper)->pause(before_op);
  try {
    Burst(*this, Storage::of(handle).value).run(keys);
  } catch (const py::error_already_set& error) {
    if (error.matches(error_type_)) suspects.insert(suspects.end(), keys.begin(), keys.end());
    failure = std::current_exception();
  } catch (...) {
    failure = std::current_exception();
  }
  Swapper::Exclusive(*handle->swapper)->resume();
  if (swapper.device != kCpu) unchecked_.insert(unchecked_.end(), keys.begin(), keys.end());
  if (failure) std::rethrow_exception(failure);
  if (!is_in_backward) finish_checks();
}

void Replayer::finish_checks() {
  const std::vector<uint64_t> keys = std::exchange(unchecked_, {});
  const bool was_abandoned = std::exchange(has_unchecked_abandoned_, false);
  if (storages_->checks.finish()) return;
  suspects.insert(suspects.end(), keys.begin(), keys.end());
  fail(was_abandoned ? kAbandoned : kOtherBits);
}

}  // namespace stepkit::torch
