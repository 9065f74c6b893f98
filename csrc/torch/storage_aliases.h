// The slots of PyTorch's storages.
#pragma once

#include <pybind11/stl.h>

#include "python/other_threads.h"
#include "torch/events.h"
#include "torch/storage_memory.h"

namespace stepkit::torch {

// What the slots of one device share. `memory` is a stepkit.torch._budget.memory.TorchMemory, and `names` is
// stepkit.torch._compat.private.
struct StorageContext {
  StorageContext(py::object device_memory, const py::object& names)
      : memory(std::move(device_memory)),
        layout(names),
        revive(names.attr("revive")),
        tensor_use_count(names.attr("tensor_use_count")),
        set_data(names.attr("set_data")),
        without_modes(names.attr("without_modes")),
        without_transforms(names.attr("without_transforms")) {}

  py::object memory;
  StorageLayout layout;
  mutable OtherThreads other_threads;
  py::object revive, tensor_use_count, set_data, without_modes, without_transforms;
  py::str storage_name{"untyped_storage"}, grad_name{"grad"}, bytes_name{"nbytes"};

  static py::object call(py::handle object, const py::str& method) {
    return checked(PyObject_CallMethodNoArgs(object.ptr(), method.ptr()));
  }
};

// A storage that autograd has saved. It can leave the device once no tensor is on it.
struct SavedStorage : Slot {
  explicit SavedStorage(std::shared_ptr<const StorageContext> shared) : context(std::move(shared)) {}
  bool is_held(bool) override { return memory.ref_count() > 1 || context->layout.tensors_on(memory) > 0; }
  std::shared_ptr<const StorageContext> context;
};

// A storage of state, and the weights, gradients or optimizer state that are on it. Those tensors, its
// *aliases*, move with it. They may be thousands, so what runs for each layer takes constant time.
//
// Whoever keeps the memory's address must keep the memory alive too: through the storage, through another
// tensor on it, or through a C++ reference to an alias, as a collective and a DLPack export do. All three are
// counted, and the storage is held while any count is higher than the aliases explain.
class StorageAliases : public SavedStorage {
 public:
  StorageAliases(std::shared_ptr<const StorageContext> shared, Swapper& swapper, py::object storage)
      : SavedStorage(std::move(shared)),
        swapper_(swapper),
        storage_(std::move(storage)),
        expected_memory_(context->layout.memory_of(storage_)) {}

  // `parameter` is null unless the tensor is its gradient.
  void add(py::handle tensor, py::handle parameter = {}) {
    if (!aliases_.count(tensor.ptr())) {
      aliases_.try_emplace(tensor.ptr(), Alias{{tensor, [this, tensor] { remove(tensor); }}});
    }
    if (parameter) aliases_.at(tensor.ptr()).parameter = py::weakref(parameter);
    expected_tensors_ = aliases_.size();
  }

  // The buffer goes with its last tensor, unless autograd has saved it. So this may destroy the slot.
  void remove(py::handle tensor) {
    swapper_.unindex(tensor, *this);
    aliases_.extract(tensor.ptr());
    expected_tensors_ = std::min(expected_tensors_, aliases_.size());
    if (aliases_.empty()) const HandleRef last = std::move(keep);
  }

  // Drops the weak references that gradients have to a parameter.
  void forget_parameter(py::handle parameter) {
    for (auto& [tensor, alias] : aliases_) {
      if (alias.parameter && alias.parameter().is(parameter)) alias.parameter = py::object();
    }
  }

  // The tensors no longer find the buffer or keep it alive, but still move with it.
  void release() {
    for (const auto& [tensor, alias] : aliases_) swapper_.unindex(tensor, *this);
    const HandleRef last = std::move(keep);
  }

  // Null if it has died.
  py::object tensor(PyObject* identity) const {
    const auto found = aliases_.find(identity);
    return found == aliases_.end() ? py::object() : revived(found->second.life());
  }
  PyObject* any_identity() const { return aliases_.empty() ? nullptr : aliases_.begin()->first; }

  const py::object& contents() const override { return storage_; }
  // Whether the program has changed the storage in place, so that the engine's record no longer describes it.
  bool has_other_memory() const { return !context->layout.memory_of(storage_).is_same(expected_memory_); }

  bool is_held(bool exactly) override {
    if (has_other_holder(expected_tensors_)) return true;
    // Polls of a buffer that has been found held stay exact, or it would pass for idle.
    if (!exactly && !was_held_) return false;
    const Entered unrecorded(context->without_modes());
    const py::list aliases = tensors();
    return was_held_ = any_has_cpp_holder(aliases) || has_other_holder(aliases.size());
  }

  HandleRef keep;
  swap::Kind kind = swap::kOther;
  bool is_leaving_cpu = false;  // as in `model.cuda()`, its holders stay behind
  size_t harmless_tensors = 0;  // that are on the storage, and will never read or write it again

 private:
  struct Alias {
    WeakRef life;
    py::object parameter{};  // a weak reference
  };

  // Null for None. Up to PyTorch 2.9, a tensor that only C++ refers to has to be handed back to Python.
  py::object revived(const py::object& tensor) const {
    if (!tensor.is_none() && !context->revive.is_none()) context->revive(tensor);
    return tensor.is_none() ? py::object() : tensor;
  }

  // Leaves out those that the program has given other data. Python code may run meanwhile, and remove
  // aliases.
  py::list tensors() {
    std::vector<PyObject*> identities;
    for (const auto& [identity, alias] : aliases_) identities.push_back(identity);
    py::list found;
    for (PyObject* identity : identities) {
      const py::object alive = tensor(identity);
      if (alive && context->call(alive, context->storage_name).is(storage_)) found.append(alive);
    }
    expected_tensors_ = found.size();
    return found;
  }

  bool has_other_holder(size_t aliases) const {
    const size_t tensors = context->layout.tensors_on(storage_);
    return tensors > aliases + harmless_tensors || has_other_memory() ||
           context->layout.python_references(storage_, tensors) > 1 + memory.is(storage_);
  }

  // A tensor's own Python object refers to it, and so does a parameter to its gradient. Those never keep an
  // address, and neither do the references that TorchMemory.known_references counts.
  bool has_cpp_holder(py::handle tensor) const {
    const auto others = context->tensor_use_count(tensor).cast<size_t>() - 1;
    if (others == 0) return false;
    const auto found = aliases_.find(tensor.ptr());
    if (found == aliases_.end() || !found->second.parameter)
      return others > context->memory.attr("known_references")(tensor).cast<size_t>();
    const py::object parameter = revived(found->second.parameter());
    return others > 1 || !parameter || !py::getattr(parameter, context->grad_name).is(tensor);
  }

  bool any_has_cpp_holder(const py::list& aliases) const {
    return std::any_of(aliases.begin(), aliases.end(),
                       [this](py::handle each) { return has_cpp_holder(each); });
  }

  // Python only prepares the new views, so that Ctrl-C cannot leave some of the tensors moved.
  bool repoint(const swap::HostBlock& block, swap::Bytes bytes, const std::function<void()>& copy) override {
    const Entered unrecorded(context->without_modes()), untransformed(context->without_transforms());
    const py::object storage = block ? context->memory.attr("allocate")(0) : memory;
    if (block) context->layout.lend(storage, block, bytes);
    const py::list moving = tensors(), views = context->memory.attr("views_like")(moving, storage);
    if (!std::exchange(is_leaving_cpu, false)) {
      const auto threads = context->memory.attr("other_threads")().cast<std::vector<long>>();
      if (any_has_cpp_holder(moving)) return false;
      // From here on this thread keeps the GIL, so no other can take hold of the state.
      context->other_threads.wait_until_still(threads, bytes);
      if (has_other_holder(moving.size())) return false;
    }
    copy();
    for (size_t i = 0; i < moving.size(); ++i) context->set_data(moving[i], views[i]);
    storage_ = storage;
    expected_memory_ = context->layout.memory_of(storage_);
    return true;
  }

  Swapper& swapper_;
  py::object storage_;  // where the tensors point: `memory`, or the host copy
  StorageMemory expected_memory_;
  std::unordered_map<PyObject*, Alias> aliases_;
  size_t expected_tensors_ = 0;  // how many of them are on `storage_`, as far as is known
  bool was_held_ = false;
};

}  // namespace stepkit::torch
