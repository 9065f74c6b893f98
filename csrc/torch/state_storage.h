// The record of a storage that the program can reach at any time.
#pragma once

#include <pybind11/stl.h>

#include "memory/heap.h"
#include "python/other_threads.h"
#include "torch/write_watch.h"

namespace stepkit::torch {

// A storage of state, and the weights, gradients or optimizer state that are on it: its *aliases*. Off the
// device its memory is its host copy. The aliases may be thousands, so what runs for each layer takes
// constant time.
//
// Whoever keeps the memory's address must keep the memory alive too: through the storage, through another
// tensor on it, or through a C++ reference to an alias, as a collective and a DLPack export do. All three are
// counted, and the storage is held while any count is higher than the aliases explain.
class StateStorage : public Storage {
 public:
  StateStorage(Storages& all, py::object storage, budget::Kind of_kind)
      : Storage(all, std::move(storage)), kind(of_kind), expected_memory_(memory()) {}

  // Null unless the handle is of state.
  static StateStorage* of(const HandleRef& handle) {
    return handle && Storage::of(handle).is_state() ? static_cast<StateStorage*>(&handle->slot) : nullptr;
  }
  bool is_state() const override { return true; }

  // The live aliases, without those that the program has given other data. Python code may run during the
  // loop and remove aliases, so it walks a copy.
  py::list tensors() {
    std::vector<PyObject*> identities;
    for (const auto& [identity, alias] : aliases_) identities.push_back(identity);
    py::list found;
    for (PyObject* identity : identities) {
      const py::object alive = tensor(identity);
      if (alive && storage_of(alive).is(object)) found.append(alive);
    }
    expected_tensors_ = found.size();
    return found;
  }

  using Threads = std::vector<std::pair<long, unsigned long>>;
  // Whether one of the threads is in a long call that may be using one of these tensors.
  static bool is_used_by(const Storages& storages, const Threads& threads, const py::list& aliases) {
    if (threads.empty() || aliases.empty()) return false;
    std::vector<Address> addresses;
    for (const py::handle each : aliases) {
      for (const Address address : storages.layout.addresses_of(each)) addresses.push_back(address);
    }
    std::sort(addresses.begin(), addresses.end());
    return std::any_of(threads.begin(), threads.end(), [&](const auto& thread) {
      return OtherThread(thread.first, thread.second, storages.swapper.device == kCpu)
          .may_be_using(addresses);
    });
  }

  // `parameter` is null unless the tensor is its gradient.
  void add(py::handle tensor, py::handle parameter = {}) {
    if (!aliases_.count(tensor.ptr())) {
      aliases_.try_emplace(tensor.ptr(), Alias{{tensor, [this, tensor] { remove(tensor); }}});
    }
    if (parameter) aliases_.at(tensor.ptr()).parameter = py::weakref(parameter);
    expected_tensors_ = aliases_.size();
  }

  // Removing the last alias removes the buffer, unless autograd has saved it. So this may destroy `*this`.
  void remove(py::handle tensor) {
    storages->unindex(tensor, *this);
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
    stop_watching();
    for (const auto& [tensor, alias] : aliases_) storages->unindex(tensor, *this);
    const HandleRef last = std::move(keep);
  }

  // The alias whose Python object is at this address. Null if it has died.
  py::object tensor(PyObject* identity) const {
    const auto found = aliases_.find(identity);
    return found == aliases_.end() ? py::object() : revived(found->second.life());
  }
  PyObject* any_identity() const { return aliases_.empty() ? nullptr : aliases_.begin()->first; }

  // Whether the program has changed the storage in place, so that the engine's record no longer describes it.
  bool has_other_memory() const {
    return !(watch_ ? watch_->has_same_memory() : memory().is_same(expected_memory_));
  }

  bool has_other_tensors() { return foreign_tensors() > aliases_.size(); }

  bool is_held(bool exactly) override {
    if (has_holder_besides(expected_tensors_)) return true;
    // Once a buffer has been found held, its polls are exact, since a quick poll could miss that holder.
    if (!exactly && !was_held_) return false;
    const OutsideModes unrecorded;
    const py::list aliases = tensors();
    return was_held_ = any_has_cpp_holder(aliases) || has_holder_besides(aliases.size());
  }

  bool is_frozen() override {
    if (kind != budget::kWeights) return false;
    const OutsideModes unrecorded;
    const py::list aliases = tensors();
    return std::none_of(aliases.begin(), aliases.end(),
                        [](py::handle each) { return is_true(each, attribute().requires_grad); });
  }

  void watch_frozen() override {
    if (!is_frozen()) return;
    const OutsideModes unrecorded;
    const py::list aliases = tensors();
    versions_.clear();
    for (const py::handle each : aliases) {
      if (holds(each.attr("is_inference"))) return;
      versions_.emplace_back(each.ptr(), version_of(each));
    }
    storages->memory.attr("announce_list_writes")();
    if (!aliases.empty() && !has_other_memory()) watch_.emplace(*this, aliases[0]);
  }
  void stop_watching() { watch_.reset(); }

  // The versions show a write by a kernel that has escaped the watch.
  bool may_have_changed() override {
    if (!watch_ || !watch_->is_untouched()) return true;
    const OutsideModes unrecorded;
    return std::any_of(versions_.begin(), versions_.end(), [this](const auto& each) {
      const py::object alive = tensor(each.first);
      return alive && version_of(alive) != each.second;
    });
  }

  HandleRef keep;
  const budget::Kind kind;
  bool is_misplaced = false;      // see State::evict
  bool is_new_and_empty = false;  // nothing can hold it before its first `repoint`
  size_t harmless_tensors = 0;    // other tensors on the storage that will never read or write it again

 private:
  struct Alias {
    WeakRef life;
    py::object parameter{};  // a weak reference
  };

  // Null for None. Up to PyTorch 2.9, a tensor that only C++ refers to has to be handed back to Python.
  py::object revived(const py::object& tensor) const {
    if (!tensor.is_none() && !storages->revive.is_none()) storages->revive(tensor);
    return tensor.is_none() ? py::object() : tensor;
  }

  bool has_holder_besides(size_t aliases) {
    return has_other_holder(aliases + harmless_tensors) || has_other_memory();
  }

  // A tensor's own Python object refers to it, and so does a parameter to its gradient. Those never keep an
  // address, and neither do the references that TorchMemory.known_references counts.
  bool has_cpp_holder(py::handle tensor) const {
    const size_t others = storages->layout.cpp_references(tensor);
    if (others == 0) return false;
    const auto found = aliases_.find(tensor.ptr());
    if (found == aliases_.end() || !found->second.parameter)
      return others > storages->memory.attr("known_references")(tensor).cast<size_t>();
    const py::object parameter = revived(found->second.parameter());
    return others > 1 || !parameter || !py::getattr(parameter, attribute().grad).is(tensor);
  }

  bool any_has_cpp_holder(const py::list& aliases) const {
    return std::any_of(aliases.begin(), aliases.end(),
                       [this](py::handle each) { return has_cpp_holder(each); });
  }

  // Kernels can round differently at another alignment, so new memory gets the original's misalignment.
  void receive(py::object allocated) override {
    spare_ = LooseMemory(storages->layout.memory_of(allocated));
    if (misalignment == 0) return;
    const StorageMemory whole = spare_.fields();
    spare_ = LooseMemory(std::make_shared<LooseMemory>(std::move(spare_)),
                         static_cast<char*>(whole.data) + misalignment, whole.bytes - misalignment);
  }
  void free() override { spare_ = {}; }
  std::pair<Address, Bytes> locate() override {
    const StorageMemory& fields = spare_.fields().data ? spare_.fields() : memory();
    return {reinterpret_cast<Address>(fields.data), fields.bytes};
  }

  bool repoint(const budget::HostBlock& block, Bytes bytes, const budget::Client::Copying& copy) override {
    const OutsideModes unrecorded;
    const auto threads = storages->memory.attr("other_threads")().cast<Threads>();
    const py::list moving = tensors();
    if (any_has_cpp_holder(moving)) return false;
    // From here on this thread keeps the GIL, so no other can take hold of the state.
    if (is_used_by(*storages, threads, moving)) return false;
    const bool is_changed = may_have_changed();
    stop_watching();
    if (!std::exchange(is_new_and_empty, false) && has_holder_besides(moving.size())) return false;
    copy(is_changed);
    if (block) spare_ = LooseMemory(block, block.get(), bytes);
    spare_.exchange(memory());
    expected_memory_ = memory();
    // A checkpoint stays mapped for as long as any of its tensors has not moved.
    if (const StorageMemory& old = spare_.fields(); block && storages->layout.is_part_of_file(old))
      memory::drop_unwritten_pages(reinterpret_cast<Address>(old.data), old.bytes);
    block ? stop_counting(object) : free();
    return true;
  }

  LooseMemory spare_;  // its device memory, between `receive` and `repoint` or between `repoint` and `free`
  StorageMemory expected_memory_;
  std::unordered_map<PyObject*, Alias> aliases_;
  size_t expected_tensors_ = 0;  // how many aliases are still on the storage, as far as is known
  bool was_held_ = false;
  std::optional<WriteWatch> watch_;                      // of its host copy
  std::vector<std::pair<PyObject*, int64_t>> versions_;  // of the aliases, when the watch began
};

}  // namespace stepkit::torch
