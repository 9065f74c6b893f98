#include "torch/state.h"

#include <pybind11/typing.h>

#include "memory/overflow.h"
#include "python/waiting_threads.h"
#include "torch/graph.h"

namespace stepkit::torch {
namespace {

constexpr auto state_of = StateStorage::of;

Bytes bytes_of(py::handle tensor) { return to_int(py::getattr(tensor, attribute().nbytes)); }

}  // namespace

py::object State::tensor(PyObject* identity) const {
  const HandleRef handle = storages_->find(identity);
  const py::object found = state_of(handle) ? state_of(handle)->tensor(identity) : py::object();
  return found ? found : py::none();
}

// Once it has the list of threads, this one keeps the GIL, so no other can start a new call. Finding out can
// take a second, so a "yes" stands for twenty times as long as it took.
bool State::is_in_use_elsewhere() {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start = Clock::now();
  if (start < in_use_until_) return true;
  const OutsideModes unrecorded;
  const auto threads = storages_->memory.attr("other_threads")().cast<StateStorage::Threads>();
  if (threads.empty()) return false;
  py::list aliases;
  bool has_numpy_view = false;  // for which PyTorch makes the storage's size final
  for (const HandleRef& handle : swapper_->handles()) {
    StateStorage* const record = state_of(handle);
    if (!record) continue;
    for (const py::handle each : record->tensors()) aliases.append(each);
    has_numpy_view |=
        record->has_other_tensors() && call_method(record->object, attribute().resizable).ptr() == Py_False;
  }
  if (has_numpy_view && !python::other_threads_only_wait()) return true;
  for (const auto& [id, handle] : threads) OtherThread(id, handle, false).wait_for_call();
  const bool is_in_use = std::any_of(threads.begin(), threads.end(), [&](const auto& thread) {
    return StateStorage::is_used_by(*storages_, {thread}, aliases) &&
           !OtherThread(thread.first, thread.second, false).stays_asleep();
  });
  if (is_in_use) in_use_until_ = Clock::now() + 20 * (Clock::now() - start);
  return is_in_use;
}

Bytes State::adopt(const py::iterable& tensors, budget::Kind kind) {
  Bytes added = 0;
  for (const py::handle each : tensors) {
    const bool is_new = !knows(each);
    if (refresh(each, kind) && is_new) added += bytes_of(each);
  }
  return added;
}

bool State::adopt_view(py::handle tensor) {
  const HandleRef handle = storages_->find(storage_of(tensor));
  if (!state_of(handle) || is_outdated(*state_of(handle))) return false;
  return register_alias(tensor, handle), true;
}

void State::adopt_gradients(const py::iterable& parameters) {
  for (const py::handle each : parameters) {
    const py::object gradient = py::getattr(each, attribute().grad);
    if (const HandleRef handle = gradient.is_none() ? nullptr : refresh(gradient, budget::kGradients))
      state_of(handle)->add(gradient, each);
  }
}

// Python only prepares the new views, so that Ctrl-C cannot leave some of the tensors moved.
void State::adopt_from_cpu(const py::list& tensors, budget::Kind kind) {
  const py::object on_cpu = storage_of(tensors[0]);
  const HandleRef handle =
      add_storage(swapper_->allocate_memory(0), kind, &storages_->layout.memory_of(on_cpu));
  const py::list views = storages_->memory.attr("views_like")(tensors, state_of(handle)->object);
  const py::object set_data = storages_->memory.attr("set_data");
  for (size_t i = 0; i < tensors.size(); ++i)
    set_data(tensors[i], views[i]), register_alias(tensors[i], handle);
}

void State::forget(py::handle tensor) {
  for (const HandleRef& handle : swapper_->handles()) {
    if (state_of(handle)) state_of(handle)->forget_parameter(tensor);
  }
  if (const HandleRef handle = storages_->find(tensor); state_of(handle)) state_of(handle)->remove(tensor);
}

void State::release() {
  for (const HandleRef& handle : swapper_->handles()) {
    if (state_of(handle)) state_of(handle)->release();
  }
}

void State::lock(const py::iterable& tensors, Bytes room, bool writes, bool in_backward) {
  std::vector<HandleRef> handles;
  std::vector<budget::Use> uses;
  for (const py::handle each : tensors) {
    if (!knows(each)) continue;
    const Bytes bytes = bytes_of(each);
    if ((!uses.empty() && bytes > room) || !handles.emplace_back(refresh(each))) continue;
    room -= bytes;
    uses.push_back({handles.back()->slot.id, writes});
  }
  if (uses.empty() && swapper_->engine().locked().empty()) return;
  Swapper::Exclusive(*swapper_)->lock(uses, in_backward ? budget::OpKind::kRestore : budget::OpKind::kSave);
}

// A locked weight has been given new data by its running layer, which will use it. Any other assignment is
// treated as part of an update.
void State::take_new_data(py::handle tensor, bool in_backward) {
  if (!knows(tensor)) return;
  const budget::Id before = storages_->find(tensor)->slot.id;
  const HandleRef handle = refresh(tensor);
  if (!handle || handle->slot.id == before) return;
  const Swapper::Exclusive engine(*swapper_);
  if (!engine->locked().count(before)) return engine->use({}, budget::OpKind::kUpdate, 2 * bytes_of(tensor));
  std::vector<budget::Use> uses{{handle->slot.id, false}};
  for (const budget::Id id : engine->locked()) {
    if (id != before && id != handle->slot.id && swapper_->find_slot(id)) uses.push_back({id, false});
  }
  engine->lock(uses, in_backward ? budget::OpKind::kRestore : budget::OpKind::kSave);
}

void State::prepare_for_holders(const py::iterable& tensors, size_t harmless_tensors) {
  struct Tolerance {
    ~Tolerance() {
      for (const HandleRef& handle : handles) state_of(handle)->harmless_tensors = 0;
    }
    std::vector<HandleRef> handles;
  } tolerance;
  std::vector<budget::Use> uses;
  for (const py::handle each : tensors) {
    const HandleRef handle = knows(each) ? refresh(each) : nullptr;
    if (!handle) continue;
    state_of(tolerance.handles.emplace_back(handle))->harmless_tensors = harmless_tensors;
    uses.push_back({handle->slot.id, false});
  }
  Swapper::Exclusive(*swapper_)->prepare_for_holders(uses);
}

void State::evict(bool only_misplaced) {
  if (only_misplaced && !std::exchange(has_misplaced_, false)) return;
  const std::vector<HandleRef> handles = swapper_->handles();
  std::vector<budget::Id> chosen;
  for (const HandleRef& handle : handles) {
    StateStorage* const record = state_of(handle);
    if (record && (std::exchange(record->is_misplaced, false) || !only_misplaced))
      chosen.push_back(record->id);
  }
  Swapper::Exclusive(*swapper_)->evict_state(chosen);
}

bool State::has_views_of_locked() const {
  const std::set<budget::Id>& locked = swapper_->engine().locked();
  return std::any_of(locked.begin(), locked.end(), [this](budget::Id id) {
    Slot* const slot = swapper_->find_slot(id);
    return slot && static_cast<StateStorage*>(slot)->has_other_tensors();
  });
}

bool State::is_held(py::handle tensor) const {
  const HandleRef handle = storages_->find(tensor);
  return state_of(handle) && state_of(handle)->is_held(true);
}

py::list State::all_storages() const {
  py::list storages;
  for (const HandleRef& handle : swapper_->handles()) {
    if (StateStorage* const record = state_of(handle))
      record->stop_watching(), storages.append(record->object);
  }
  return storages;
}

// With `on_host`, the storage is empty and gets a copy of that memory.
HandleRef State::add_storage(const py::object& storage, budget::Kind kind, const StorageMemory* on_host) {
  const StorageMemory fields = on_host ? *on_host : storages_->layout.memory_of(storage);
  const auto address = reinterpret_cast<Address>(fields.data);
  if (!on_host) storages_->count(storage, fields);
  auto record = std::make_unique<StateStorage>(*storages_, storage, kind);
  // A file's tensors, as safetensors maps them, need not be aligned.
  if (!on_host)
    record->misalignment = static_cast<Bytes>(address % storages_->memory.attr("alignment").cast<Address>());
  record->is_new_and_empty = on_host != nullptr;
  has_misplaced_ |= record->is_misplaced =
      !on_host && (swapper_->device == kCpu ? memory::Overflow::instance().owns(address)
                                            : fields.deleter == LooseMemory::release_owner);
  HandleRef handle;
  const Swapper::Exclusive engine(*swapper_, Swapper::Exclusive::kStayingPassive);
  handle = storages_->add(std::move(record));
  engine->add_state(handle->slot.id, fields.bytes, kind, handle->slot.misalignment, on_host ? address : 0);
  return handle;
}

void State::register_alias(py::handle tensor, const HandleRef& handle) {
  if (const HandleRef old = storages_->find(tensor); old && old != handle) state_of(old)->remove(tensor);
  state_of(handle)->add(tensor);
  state_of(handle)->keep = handle;
  storages_->index[tensor.ptr()] = state_of(handle);
}

// A storage that has been resized needs a new buffer. One that has been given to other processes keeps its
// buffer, which is held from then on, on the device or off it.
bool State::is_outdated(const StateStorage& record) const {
  return record.has_other_memory() && storages_->layout.is_sole_owner(record.object);
}

// Returns the tensor's buffer, adopting it if it is new or has other data than it had. Null if it cannot
// move.
HandleRef State::refresh(py::handle tensor, budget::Kind kind) {
  if (const HandleRef known = storages_->find(tensor); StateStorage* record = state_of(known)) {
    kind = record->kind;
    if (storage_of(tensor).is(record->object) && !is_outdated(*record)) return record->add(tensor), known;
    record->remove(tensor);
  }
  // Optimizers count steps in scalars, for which `can_adopt` would be called again in every step.
  if (is_plain_tensor(tensor) && to_int(py::getattr(tensor, attribute().ndim)) == 0) return nullptr;
  if (!storages_->memory.attr("can_adopt")(tensor).cast<bool>()) return nullptr;
  const py::object storage = storage_of(tensor);
  HandleRef handle = storages_->find(storage);
  if (handle && !state_of(handle)) return nullptr;  // it is a saved activation too
  if (!handle || is_outdated(*state_of(handle))) {
    if (!storages_->layout.is_sole_owner(storage)) return nullptr;
    handle = add_storage(storage, kind);
  }
  register_alias(tensor, handle);
  return handle;
}

void bind_state(py::module_& module) {
  py::class_<State, std::shared_ptr<State>>(module, "State", py::module_local())
      .def(py::init<std::shared_ptr<Swapper>, py::object, py::object>(), "swapper"_a, "memory"_a, "names"_a)
      .def("knows", &State::knows, "tensor"_a)
      .def("adopt", &State::adopt, "tensors"_a, "kind"_a)
      .def("adopt_from_cpu", &State::adopt_from_cpu, "tensors"_a, "kind"_a)
      .def("adopt_gradients", &State::adopt_gradients, "parameters"_a)
      .def("evict", &State::evict, "only_misplaced"_a = false)
      .def(
          "has_weak_reference",
          [](const State& self, py::handle tensor) {
            return self.storages()->layout.has_weak_reference(tensor);
          },
          "tensor"_a)
      .def("adopt_view", &State::adopt_view, "tensor"_a)
      .def("has_views_of_locked", &State::has_views_of_locked)
      .def("forget", &State::forget, "tensor"_a)
      .def("is_held", &State::is_held, "tensor"_a)
      .def("lock", &State::lock, "tensors"_a, "room"_a, "writes"_a, "in_backward"_a)
      .def("prepare_for_holders", &State::prepare_for_holders, "tensors"_a, "harmless_tensors"_a = 0)
      .def("take_new_data", &State::take_new_data, "tensor"_a, "in_backward"_a)
      .def("all_storages", &State::all_storages)
      .def("release", &State::release);
  // The nodes that add to a leaf's gradient in a backward pass from these outputs, perhaps with repeats.
  module.def(
      "accumulators_below", [](const py::object& outputs) { return Graph(outputs).accumulators; },
      "outputs"_a);
  module.def(
      "nodes_below",
      [](const py::object& outputs, const py::type& kind, py::typing::Set<int> seen) {
        py::list found;
        for (const Graph::Node& node : Graph(outputs, &seen).nodes)
          py::isinstance(node.object, kind) ? found.append(node.object) : void();
        return found;
      },
      "outputs"_a, "kind"_a, "seen"_a);
}

}  // namespace stepkit::torch
