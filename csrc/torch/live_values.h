// The value that each storage has now, and the ways in which a value ends.
#pragma once

#include <unordered_set>

#include "torch/recipes.h"
#include "torch/state_storage.h"

namespace stepkit::torch {

// A tensor with its storage and version at one moment, which together identify its value.
struct Sighting {
  py::handle tensor;
  py::object storage;
  int64_t version = 0;
};

class LiveValues {
 public:
  // `settle` is called with a value that recipes can no longer rely on. It recomputes all that is discarded,
  // and then calls `drop_recipes`.
  LiveValues(Storages& storages, std::function<void(const Value&)> settle)
      : storages_(storages), settle_(std::move(settle)) {}

  // Nothing for a sparse tensor, an inference tensor and the like.
  static std::optional<Sighting> sight(py::handle tensor) {
    py::object storage = storage_of(tensor);
    if (!storage) return std::nullopt;
    if (const auto version = quick_version_of(tensor)) return Sighting{tensor, std::move(storage), *version};
    const py::object version = stolen(PyObject_GetAttr(tensor.ptr(), api().version_name.ptr()));
    if (!version) return ignore_error(), std::nullopt;
    return Sighting{tensor, std::move(storage), to_int(version)};
  }

  // Where a storage's value is kept; null if none is known.
  ValueRef& place_of(py::handle storage) {
    auto found = by_storage_.find(storage.ptr());
    if (found != by_storage_.end()) return found->second.value;
    WeakRef life(storage, [this, storage] { forget(storage); });
    return by_storage_.emplace(storage.ptr(), Entry{std::move(life), nullptr}).first->second.value;
  }
  void forget(py::handle storage) { by_storage_.extract(storage.ptr()); }

  // The tensor's value. One that no call was seen to make is a *root*.
  const ValueRef& of(const Sighting& seen) {
    ValueRef& value = place_of(seen.storage);
    if (value && value->version != seen.version && !value->is_volatile) {
      // The version has changed unseen. Within a round (see `round`) the cause may be an alias with its own
      // version counter, so the value stays spoilt. A last resort's output is replaced instead, since a
      // custom Function gives a new version to what it has marked as dirty.
      const bool for_good = value->round == round && value->last_resort < 0;
      spoil(*value);
      if (auto* entry = logged(*value); entry && value->round != round) entry->is_lasting = true;
      if (!for_good) value = nullptr;
    }
    if (value) return value;
    value = make(seen);
    const HandleRef handle = storages_.find(seen.storage);
    value->handle = handle;
    value->is_saved = handle && !Storage::of(handle).is_only_for_replay;
    // Memory that is not PyTorch's own, such as a NumPy array's, can be written in other ways.
    value->is_volatile |= !StateStorage::of(handle) && !has_type(seen.tensor, api().parameter_type) &&
                          call_method(seen.storage, attribute().resizable).ptr() != Py_True;
    return value;
  }

  void note_alias(py::handle weight, py::handle alias) {
    const std::optional<Sighting> seen = sight(weight);
    if (!seen) return;
    of(*seen)->has_alias = true;
    aliases_.emplace_back(alias);
  }
  // Backward's hooks could write through an alias that the program has kept, and the tape would not see that.
  void spoil_kept_aliases() {
    for (const py::weakref& reference : std::exchange(aliases_, {})) {
      const py::object alias = reference();
      const py::object storage = alias.is_none() ? py::object() : storage_of(alias);
      if (const ValueRef value = storage ? place_of(storage) : nullptr) spoil(*value);
    }
  }
  // Whether the tensor is a weight's alias, such as `.data`, whose version differs from the weight's. Reading
  // it must not count as a change. Writes through it are seen anyway, since values go by storage.
  bool is_alias(const Sighting& seen) {
    const ValueRef& value = place_of(seen.storage);
    return value && value->has_alias && value->version != seen.version &&
           !is_true(seen.tensor, attribute().requires_grad);
  }

  ValueRef make(const Sighting& seen) const {
    const auto value = std::make_shared<Value>();
    const StorageMemory& memory = storages_.layout.memory_of(seen.storage);
    value->bytes = memory.bytes;
    value->version = seen.version;
    value->is_volatile = !storages_.is_on_device(memory);
    return value;
  }

  // Whether the tensor spans its whole storage. A replay would not repeat bytes that are left unwritten.
  bool covers(const Sighting& seen, const Value& value) const {
    const py::object bytes = stolen(PyObject_GetAttr(seen.tensor.ptr(), attribute().nbytes.ptr()));
    if (!bytes) ignore_error();
    return bytes && PyLong_AsLongLong(bytes.ptr()) >= value.bytes;
  }

  // Gives the value a number in the log, unless it has one. `salt` tells it from the call's other values.
  budget::CallLog::LoggedValue& enter(Value& value, uint64_t call_key, int64_t salt) {
    // A graph that saved the value has been dropped, as that of `x.norm().item()` is.
    if (std::exchange(value.round, round) == round && value.is_saved && value.handle.expired()) {
      value.is_saved = value.is_watched = false;
      if (auto* entry = logged(value)) entry->buffer = -1;
    }
    if (value.number < 0) {
      value.number = static_cast<int>(log->values.size());
      value.key = mix_hash(call_key, salt);
      value.is_volatile |= tainted.count(value.key) > 0;
      log->values.emplace_back().bytes = value.bytes;
      if (const HandleRef handle = value.handle.lock()) logged(value)->buffer = handle->slot.id;
    }
    logged(value)->can_be_read &= !value.is_volatile;
    logged(value)->readable_from = value.readable_from;
    return *logged(value);
  }

  budget::CallLog::LoggedValue* logged(const Value& value) const {
    return log && value.number >= 0 ? &log->values[static_cast<size_t>(value.number)] : nullptr;
  }

  // Bars replays from reading or making the value. The log, and so later plans, are affected only if the
  // value's backward pass has not ended.
  void spoil(Value& value) {
    if (value.recipe || !value.held.expired()) settle_(value);
    value.is_volatile = true;
    if (auto* entry = logged(value); entry && value.round == round)
      entry->can_be_read = entry->can_be_made = false;
  }

  // The value is saved for a custom backward function, which may write to it. So only the replays of calls
  // from `first_call` on may read it: the first backward pass has finished with their outputs before that
  // function runs. A second pass may need them again, so those calls are last resorts.
  void expose(Value& value, int first_call) {
    if (value.first_reader < first_call) settle_(value);
    value.readable_from = first_call;
    if (auto* entry = logged(value)) entry->readable_from = first_call;
  }

  // Comes before a write that PyTorch counts. The value can still be recomputed, but not held.
  void overwrite(const Sighting& seen) {
    const ValueRef value = of(seen);
    const bool is_volatile = value->is_volatile;
    if (value->is_saved) {
      spoil(*value);
    } else if (!value->held.expired()) {
      settle_(*value);
    }
    // A weight that is updated after backward has lasted for as long as any replay wanted it.
    if (auto* entry = logged(*value))
      (value->round == round ? entry->is_overwritten : entry->is_lasting) = true;
    place_of(seen.storage) = nullptr;
    if (is_volatile) of(seen)->is_volatile = true;
  }

  void drop_recipes() {
    for (const ValueRef& value : all()) value->recipe = nullptr, value->first_reader = kNoCall;
  }

  // Values that outlive the step are logged as lasting: the program keeps them anyway.
  void end_step() {
    for (const ValueRef& value : all()) {
      const HandleRef handle = value->handle.lock();
      const bool is_only_held =
          handle && Storage::of(handle).is_only_for_replay && !handle->slot.is_held(true);
      if (auto* entry = logged(*value); entry && !is_only_held) entry->is_lasting = true;
    }
    const auto storages = std::exchange(by_storage_, {});
    aliases_.clear();
    log = nullptr;
    round = 0;
  }

  std::shared_ptr<budget::CallLog> log;
  int round = 0;                         // the backward passes that have ended in this step
  std::unordered_set<uint64_t> tainted;  // the keys of values that were found to be written unseen

 private:
  struct Entry {
    WeakRef life;
    ValueRef value;
  };

  // Returns a copy, since dropping a recipe can free storages and so change the map.
  std::vector<ValueRef> all() const {
    std::vector<ValueRef> found;
    for (const auto& [storage, entry] : by_storage_) found.push_back(entry.value);
    found.erase(std::remove(found.begin(), found.end(), nullptr), found.end());
    return found;
  }

  Storages& storages_;
  const std::function<void(const Value&)> settle_;
  std::unordered_map<PyObject*, Entry> by_storage_;
  std::vector<py::weakref> aliases_;  // of weights, since the last backward pass began
};

}  // namespace stepkit::torch
