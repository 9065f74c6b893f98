// The one record of each PyTorch storage that the engine may move.
//
// A storage stays the same object throughout, and only its memory is exchanged. So the tensors that stepkit
// keeps on it never have to be built again. While it has no memory, nothing else can reach those tensors.
#pragma once

#include "torch/events.h"
#include "torch/replay_checks.h"
#include "torch/tensor_allocator.h"

namespace stepkit::torch {

using budget::Bytes;
class KeptView;
class Storage;
struct Value;

// The public attributes of tensors and storages that are read for each saved tensor or call.
struct Attributes {
  py::str untyped_storage = interned("untyped_storage"), detach = interned("detach"), grad = interned("grad"),
          is_leaf = interned("is_leaf"), nbytes = interned("nbytes"), element_size = interned("element_size"),
          requires_grad = interned("requires_grad"), ndim = interned("ndim"), dtype = interned("dtype"),
          shape = interned("shape"), storage_offset = interned("storage_offset"), stride = interned("stride"),
          is_conj = interned("is_conj"), is_neg = interned("is_neg"), resizable = interned("resizable"),
          set_ = interned("set_"), requires_grad_ = interned("requires_grad_"), clone = interned("clone");
};
inline const Attributes& attribute() {
  static const Attributes& all = *new Attributes;  // leaked: at exit the interpreter is gone
  return all;
}

inline bool has_type(py::handle object, py::handle type) { return py::type::handle_of(object).is(type); }
inline bool is_plain_tensor(py::handle object) {
  return has_type(object, api().tensor_type) || has_type(object, api().parameter_type);
}
inline bool is_true(py::handle object, py::handle name) { return py::getattr(object, name).ptr() == Py_True; }
// Reads the version without Python. Nothing for a subclass or an inference tensor.
inline std::optional<int64_t> quick_version_of(py::handle tensor) {
  return is_plain_tensor(tensor) ? StorageLayout::version_of(tensor) : std::nullopt;
}
// The tensor's version, read so that no torch function mode sees the access.
inline int64_t version_of(py::handle tensor) {
  if (const auto version = quick_version_of(tensor)) return *version;
  const OutsideModes unrecorded;
  return to_int(py::getattr(tensor, api().version_name));
}

// Null for a tensor without a storage, such as a sparse one.
inline py::object storage_of(py::handle tensor) {
  PyObject* const storage = PyObject_CallMethodNoArgs(tensor.ptr(), attribute().untyped_storage.ptr());
  if (!storage) ignore_error();
  return stolen(storage);
}

// The records of one budget, and what they share. `memory` is a stepkit.torch._budget.memory.TorchMemory, and
// `names` is stepkit.torch._compat.private. This object must not outlive `swapper`.
struct Storages : std::enable_shared_from_this<Storages> {
  Storages(Swapper& owner, py::object device_memory, const py::object& names)
      : swapper(owner),
        memory(std::move(device_memory)),
        revive(names.attr("revive")),
        without_transforms(names.attr("without_transforms")),
        lazy_clone(names.attr("lazy_clone")),
        layout(names),
        counts_cpu(!memory.attr("counter").is_none()),
        device_(layout.memory_of(swapper.allocate_memory(0)).device) {}

  // Takes a storage, or a weight, gradient or optimizer state on one. Null if the engine does not have it.
  HandleRef find(py::handle object) const;
  void unindex(py::handle object, const Storage& record);
  // The caller then adds the buffer to the engine.
  HandleRef add(std::unique_ptr<Storage> record);
  // Makes a buffer of a storage that a replay will read and autograd has not saved. Null if it cannot move.
  HandleRef hold(const py::object& storage);

  // A device is two bytes, and the rest of its field is padding.
  bool is_on_device(const StorageMemory& fields) const { return !((fields.device ^ device_) & 0xffff); }
  // Memory that is not PyTorch's own, such as a NumPy array's, would not be freed.
  bool can_be_freed(const StorageMemory& fields) const {
    return is_on_device(fields) && fields.data && fields.bytes > 0 && fields.is_allocator_s_own();
  }
  bool count(py::handle storage, const StorageMemory& fields) const {
    return counts_cpu && count_storage(storage, reinterpret_cast<Address>(fields.data), fields.bytes);
  }

  Swapper& swapper;
  const py::object memory, revive, without_transforms, lazy_clone;
  const StorageLayout layout;
  const bool counts_cpu;
  ReplayChecks checks{swapper, layout};
  std::unordered_map<PyObject*, Storage*> index;
  std::function<void(py::handle storage)> on_discard;

 private:
  const int64_t device_;
};

// The bytes that one module's calls have saved, and that are still alive.
struct SavedBytes {
  Bytes now = 0, peak = 0;
};

// A storage that autograd has saved. It can leave the device while only kept views are on it.
class Storage : public Slot {
 public:
  Storage(Storages& all, py::object storage)
      : object(std::move(storage)),
        storages(all.shared_from_this()),
        impl_(all.layout.storage_impl_of(object)) {}
  ~Storage() override {
    storages->unindex(object, *this);
    if (saved_by_) saved_by_->now -= saved_bytes_;
  }

  static Storage& of(const HandleRef& handle) { return static_cast<Storage&>(handle->slot); }
  StorageMemory& memory() const { return storages->layout.memory_at(impl_); }
  virtual bool is_state() const { return false; }
  void note_saved_by(const std::shared_ptr<SavedBytes>& layer) {
    saved_by_ = layer;
    layer->peak = std::max(layer->peak, layer->now += saved_bytes_ = memory().bytes);
  }
  // Counts the tensors on the storage, without kept views. All the views that are lent out count as one.
  size_t foreign_tensors();

  bool is_held(bool) override { return has_other_holder(0) || !memory().is_allocator_s_own(); }
  void receive(py::object allocated) override {
    LooseMemory(storages->layout.memory_of(allocated)).exchange(memory());
  }
  void free() override { stop_counting(object), LooseMemory{memory()}; }
  std::pair<Address, Bytes> locate() override {
    return {reinterpret_cast<Address>(memory().data), memory().bytes};
  }
  bool is_left_to_replays() override { return is_only_for_replay = views_ == 1 && !replays_view.expired(); }
  bool prepare_discard() override {
    if (!value) return false;
    checksum = storages->checks.take(memory());
    if (storages->on_discard) storages->on_discard(object);
    return true;
  }

  const py::object object;
  const std::shared_ptr<Storages> storages;
  bool is_only_for_replay = false;       // see Engine::Origin::kForReplay
  std::weak_ptr<KeptView> replays_view;  // the view that holds it for replays
  std::shared_ptr<Value> value;          // while it may be discarded: what it is recomputed from
  std::optional<Checksum> checksum;      // while it is discarded

 protected:
  bool has_other_holder(size_t expected_tensors) {
    return foreign_tensors() > expected_tensors ||
           storages->layout.python_references(object, StorageLayout::tensors_on(impl_)) > 1;
  }

 private:
  friend class KeptView;
  void* const impl_;
  size_t views_ = 0;
  std::set<const KeptView*> lent_;  // the views that may have other references than stepkit's
  std::shared_ptr<SavedBytes> saved_by_;
  Bytes saved_bytes_ = 0;
};

// A tensor that stepkit keeps for backward or for a replay, with the version that it has to have then.
class KeptView {
 public:
  explicit KeptView(py::handle given, bool detaches = true)
      : tensor_(py::reinterpret_borrow<py::object>(given)), version_(version_of(given)) {
    if (detaches) detach();
  }
  // For a step without hooks (Step::save_unhooked): wraps the tensor that autograd keeps, or its base,
  // undetached.
  struct Unhooked {};
  KeptView(py::handle kept, Unhooked)
      : is_unhooked(true), is_own_(true), tensor_(py::reinterpret_borrow<py::object>(kept)), version_(0) {}
  KeptView(const KeptView&) = delete;
  ~KeptView() {
    if (!handle_ || !is_own_) return;
    --Storage::of(handle_).views_;
    Storage::of(handle_).lent_.erase(this);
  }

  // Replaces the given tensor with a detached view, since it could lead back to the graph. A weight is kept
  // as it is, as autograd would keep it. Returns the tensor that was replaced, or null. Precedes `attach`.
  py::object detach() {
    if (is_own_ || (has_type(tensor_, api().parameter_type) && is_true(tensor_, attribute().is_leaf)))
      return {};
    py::object given = std::exchange(tensor_, call_method(tensor_, attribute().detach));
    is_own_ = true;
    return given;
  }
  // From now on the view does not keep its storage on the device, and `gc.get_objects` does not list it.
  void attach(HandleRef handle) {
    if (!(handle_ = std::move(handle)) || !is_own_) return;
    ++Storage::of(handle_).views_;
    if (!is_unhooked) PyObject_GC_UnTrack(tensor_.ptr());
    // A dispatch mode that saw the view being made may have kept it.
    if (is_lent(Storage::of(handle_).storages->layout)) lend();
  }
  // Returns the tensor. The storage must have its contents, and cannot move while the result is referred to.
  py::object lend() const {
    if (handle_ && is_own_) Storage::of(handle_).lent_.insert(this);
    return tensor_;
  }
  bool is_lent(const StorageLayout& layout) const {
    if (is_unhooked) return layout.python_references(tensor_, layout.cpp_references(tensor_)) > 1;
    return tensor_.ref_count() > 1 || layout.cpp_references(tensor_) > 0;
  }

  // For an unhooked view: whether autograd has let go of the tensor, or the program has given it other data.
  bool is_orphaned() const {
    if (!handle_) return false;
    const Storage& record = Storage::of(handle_);
    return record.storages->layout.cpp_references(tensor_) == 0 || !storage_of(tensor_).is(record.object);
  }

  const HandleRef& handle() const { return handle_; }
  // The storage may have no memory, so the caller must neither read the elements nor run Python code.
  py::handle tensor() const { return tensor_; }
  bool is_the_given_tensor() const { return !is_own_; }
  int64_t version() const { return version_; }
  bool has_changed() const { return version_of(tensor_) != version_; }

  const bool is_unhooked = false;

 private:
  HandleRef handle_;
  bool is_own_ = false;
  py::object tensor_;
  const int64_t version_;
};

inline size_t Storage::foreign_tensors() {
  while (!lent_.empty() && !(*lent_.begin())->is_lent(storages->layout)) lent_.erase(lent_.begin());
  return StorageLayout::tensors_on(impl_) - views_ + !lent_.empty();
}

inline HandleRef Storages::find(py::handle object) const {
  const auto found = index.find(object.ptr());
  return found == index.end() ? nullptr : found->second->handle.lock();
}

// Erases the entry only if it is still `record`'s: once a handle has died, the object may have a new record.
inline void Storages::unindex(py::handle object, const Storage& record) {
  if (const auto found = index.find(object.ptr()); found != index.end() && found->second == &record)
    index.erase(found);
}

inline HandleRef Storages::add(std::unique_ptr<Storage> record) {
  index[record->object.ptr()] = record.get();
  swapper.unmanaged.remove(record->object);
  return swapper.add_slot(std::move(record));
}

inline HandleRef Storages::hold(const py::object& storage) {
  HandleRef handle;
  if (!can_be_freed(layout.memory_of(storage))) return handle;
  const Swapper::Exclusive engine(swapper);
  Storage& record = Storage::of(handle = add(std::make_unique<Storage>(*this, storage)));
  record.is_only_for_replay = true;
  engine->add(record.id, record.memory().bytes, budget::Engine::Origin::kForReplay);
  return handle;
}

}  // namespace stepkit::torch
