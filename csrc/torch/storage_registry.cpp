// Gives PyTorch's storages to the swap engine, and finds them again from a tensor.
#include <pybind11/stl.h>

#include "torch/graph.h"
#include "torch/storage_aliases.h"

namespace stepkit::torch {
namespace {

using swap::Bytes;
using Origin = swap::Engine::Origin;

// Null unless the handle is of state.
StorageAliases* aliases_of(const HandleRef& handle) {
  return handle ? dynamic_cast<StorageAliases*>(&handle->slot) : nullptr;
}

// Its methods take any objects where they take tensors, and pass over those that the engine does not have.
class StorageRegistry {
 public:
  StorageRegistry(std::shared_ptr<Swapper> swapper, const py::object& memory, const py::object& names)
      : swapper_(std::move(swapper)), context_(std::make_shared<StorageContext>(memory, names)) {}
  ~StorageRegistry() { release_state(); }

  // For an activation. A `borrowed` one stays outside the budget while the program refers to it.
  HandleRef save(const py::object& storage, Bytes bytes, bool borrowed) {
    HandleRef handle;
    const Swapper::Exclusive engine(*swapper_);
    const bool is_new = !(handle = swapper_->find(storage));
    if (is_new) handle = swapper_->add_slot(std::make_unique<SavedStorage>(context_), storage);
    if (std::exchange(handle->slot.is_only_held, false) || is_new)
      engine->add(handle->slot.id, bytes, borrowed ? Origin::kBorrowed : Origin::kResident);
    engine->use({{handle->slot.id, true}}, swap::OpKind::kSave);
    return handle;
  }

  // For a storage that autograd has not saved, and that a replay will read.
  HandleRef hold(const py::object& storage, Bytes bytes) {
    HandleRef handle;
    const Swapper::Exclusive engine(*swapper_);
    handle = swapper_->add_slot(std::make_unique<SavedStorage>(context_), storage);
    handle->slot.is_only_held = true;
    engine->add(handle->slot.id, bytes, Origin::kHeld);
    return handle;
  }

  // If the storage is state: its handle, and unless it is locked, the id of a tensor.
  std::optional<std::tuple<HandleRef, uintptr_t>> find_state(py::handle storage) const {
    const HandleRef handle = swapper_->find(storage);
    const StorageAliases* aliases = aliases_of(handle);
    if (!aliases) return std::nullopt;
    const bool is_locked = swapper_->engine().locked().count(aliases->id);
    return {{handle, is_locked ? 0 : reinterpret_cast<uintptr_t>(aliases->any_identity())}};
  }

  bool knows(py::handle tensor) const { return aliases_of(swapper_->find(tensor)); }

  py::object tensor(uintptr_t identity) const {
    const HandleRef handle = swapper_->find(reinterpret_cast<PyObject*>(identity));
    const py::object found =
        aliases_of(handle) ? aliases_of(handle)->tensor(reinterpret_cast<PyObject*>(identity)) : py::object();
    return found ? found : py::none();
  }

  // Makes them state. Returns the bytes of those that are new.
  Bytes adopt(const py::iterable& tensors, swap::Kind kind) {
    Bytes added = 0;
    for (const py::handle each : tensors) {
      const bool is_new = !knows(each);
      if (refresh(each, kind) && is_new) added += bytes_of(each);
    }
    return added;
  }

  void adopt_gradients(const py::iterable& parameters) {
    for (const py::handle each : parameters) {
      const py::object gradient = py::getattr(each, context_->grad_name);
      if (const HandleRef handle = gradient.is_none() ? nullptr : refresh(gradient, swap::kGradients))
        aliases_of(handle)->add(gradient, each);
    }
  }

  // Drops every weak reference to the tensor. It stays where it is until it is adopted again.
  void forget(py::handle tensor) {
    for (const HandleRef& handle : swapper_->handles()) {
      if (StorageAliases* aliases = aliases_of(handle)) aliases->forget_parameter(tensor);
    }
    if (const HandleRef handle = swapper_->find(tensor); aliases_of(handle))
      aliases_of(handle)->remove(tensor);
  }

  // Whether anything but its own tensors can reach the memory of this state.
  bool is_held(py::handle tensor) const {
    const HandleRef handle = swapper_->find(tensor);
    return aliases_of(handle) && aliases_of(handle)->is_held(true);
  }

  // Makes the CPU's tensors on one storage the device's, pointing at a host copy.
  void adopt_from_cpu(const py::list& tensors, swap::Kind kind) {
    const HandleRef handle =
        add_state(context_->call(tensors[0], context_->storage_name), tensors, kind, true);
    for (const py::handle each : tensors) register_alias(each, handle);
  }

  // Fetches the tensors and keeps them on the device, in place of those locked before. Past the first, those
  // that do not fit in `room` are left where they are. Whether a use `writes` matters only to the plan.
  void lock(const py::iterable& tensors, Bytes room, bool writes, bool in_backward) {
    std::vector<HandleRef> handles;
    std::vector<swap::Use> uses;
    for (const py::handle each : tensors) {
      if (!knows(each)) continue;
      const Bytes bytes = bytes_of(each);
      if ((!uses.empty() && bytes > room) || !handles.emplace_back(refresh(each))) continue;
      room -= bytes;
      uses.push_back({handles.back()->slot.id, writes});
    }
    if (uses.empty() && swapper_->engine().locked().empty()) return;
    Swapper::Exclusive(*swapper_)->lock(uses, in_backward ? swap::OpKind::kRestore : swap::OpKind::kSave);
  }

  // See StatePolicy. So many `harmless_tensors` on each storage do not count as holders.
  void prepare_for_holders(const py::iterable& tensors, size_t harmless_tensors) {
    struct Tolerance {
      ~Tolerance() {
        for (const HandleRef& handle : handles) aliases_of(handle)->harmless_tensors = 0;
      }
      std::vector<HandleRef> handles;
    } tolerance;
    std::vector<swap::Use> uses;
    for (const py::handle each : tensors) {
      const HandleRef handle = knows(each) ? refresh(each) : nullptr;
      if (!handle) continue;
      aliases_of(tolerance.handles.emplace_back(handle))->harmless_tensors = harmless_tensors;
      uses.push_back({handle->slot.id, false});
    }
    Swapper::Exclusive(*swapper_)->state().prepare_for_holders(uses);
  }

  py::list state_storages() const {
    py::list storages;
    for (const HandleRef& handle : swapper_->handles()) {
      if (aliases_of(handle)) storages.append(handle->slot.contents());
    }
    return storages;
  }

  void release_state() {
    for (const HandleRef& handle : swapper_->handles()) {
      if (StorageAliases* aliases = aliases_of(handle)) aliases->release();
    }
  }

 private:
  Bytes bytes_of(py::handle tensor) const { return py::getattr(tensor, context_->bytes_name).cast<Bytes>(); }

  HandleRef add_state(const py::object& storage, const py::list& tensors, swap::Kind kind, bool on_host) {
    if (!on_host) context_->memory.attr("count")(storage);
    HandleRef handle;
    const Swapper::Exclusive engine(*swapper_);
    const auto [address, bytes] = swapper_->locate_memory(storage).cast<std::pair<Address, Bytes>>();
    auto slot = std::make_unique<StorageAliases>(context_, *swapper_, storage);
    slot->kind = kind;
    slot->is_leaving_cpu = on_host;
    for (const py::handle each : tensors) slot->add(each);
    // A file's tensors, as safetensors maps them, need not be aligned.
    if (!on_host)
      slot->misalignment = static_cast<Bytes>(address % context_->memory.attr("alignment").cast<Address>());
    handle = swapper_->add_slot(std::move(slot), on_host ? py::object() : storage);
    engine->add_state(handle->slot.id, bytes, kind, handle->slot.misalignment, on_host ? address : 0);
    return handle;
  }

  void register_alias(py::handle tensor, const HandleRef& handle) {
    if (const HandleRef old = swapper_->find(tensor); old && old != handle) aliases_of(old)->remove(tensor);
    aliases_of(handle)->add(tensor);
    aliases_of(handle)->keep = handle;
    swapper_->index(tensor, handle->slot);
  }

  // A storage that has been resized needs a new buffer. One that has been given to other processes keeps its
  // buffer, which is held from then on, on the device or off it.
  bool is_outdated(const StorageAliases& aliases) const {
    return aliases.has_other_memory() && context_->layout.is_sole_owner(aliases.contents());
  }

  // Returns the tensor's buffer, adopting it if it is new or has other data than it had. Null if it cannot
  // move.
  HandleRef refresh(py::handle tensor, swap::Kind kind = swap::kOther) {
    if (const HandleRef known = swapper_->find(tensor); StorageAliases* aliases = aliases_of(known)) {
      kind = aliases->kind;
      if (context_->call(tensor, context_->storage_name).is(aliases->contents()) && !is_outdated(*aliases))
        return aliases->add(tensor), known;
      aliases->remove(tensor);
    }
    if (!context_->memory.attr("can_adopt")(tensor).cast<bool>()) return nullptr;
    const py::object storage = context_->call(tensor, context_->storage_name);
    HandleRef handle = swapper_->find(storage);
    if (handle && !aliases_of(handle)) return nullptr;  // it is a saved activation too
    if (!handle || is_outdated(*aliases_of(handle))) {
      if (!context_->layout.is_sole_owner(storage)) return nullptr;
      handle = add_state(storage, py::list(), kind, false);
    }
    register_alias(tensor, handle);
    return handle;
  }

  std::shared_ptr<Swapper> swapper_;
  std::shared_ptr<StorageContext> context_;
};

// The nodes that add to a leaf's gradient in a backward pass from these outputs, perhaps with repeats.
std::vector<py::object> accumulators_below(const py::object& outputs) { return Graph(outputs).accumulators; }

}  // namespace

void bind_storage_registry(py::module_& module) {
  using Self = StorageRegistry;
  py::class_<Self, std::shared_ptr<Self>>(module, "StorageRegistry", py::module_local())
      .def(py::init<std::shared_ptr<Swapper>, py::object, py::object>(), "swapper"_a, "memory"_a, "names"_a)
      .def("save", &Self::save, "storage"_a, "bytes"_a, "borrowed"_a)
      .def("hold", &Self::hold, "storage"_a, "bytes"_a)
      .def("find_state", &Self::find_state, "storage"_a)
      .def("knows", &Self::knows, "tensor"_a)
      .def("tensor", &Self::tensor, "identity"_a)
      .def("adopt", &Self::adopt, "tensors"_a, "kind"_a)
      .def("adopt_from_cpu", &Self::adopt_from_cpu, "tensors"_a, "kind"_a)
      .def("adopt_gradients", &Self::adopt_gradients, "parameters"_a)
      .def("forget", &Self::forget, "tensor"_a)
      .def("is_held", &Self::is_held, "tensor"_a)
      .def("lock", &Self::lock, "tensors"_a, "room"_a, "writes"_a, "in_backward"_a)
      .def("prepare_for_holders", &Self::prepare_for_holders, "tensors"_a, "harmless_tensors"_a = 0)
      .def("state_storages", &Self::state_storages)
      .def("release_state", &Self::release_state);
  module.def("accumulators_below", accumulators_below, "outputs"_a);
}

}  // namespace stepkit::torch
