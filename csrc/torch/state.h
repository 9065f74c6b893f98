// Gives weights, gradients and optimizer state to the engine, and tells it when they are about to be used.
#pragma once

#include <chrono>

#include "torch/state_storage.h"

namespace stepkit::torch {

// Its methods take any objects where they take tensors, and pass over those that the engine does not have.
class State {
 public:
  State(std::shared_ptr<Swapper> swapper, const py::object& memory, const py::object& names)
      : swapper_(std::move(swapper)), storages_(std::make_shared<Storages>(*swapper_, memory, names)) {
    swapper_->is_state_in_use_elsewhere = [this] { return is_in_use_elsewhere(); };
  }
  State(const State&) = delete;
  ~State() { swapper_->is_state_in_use_elsewhere = nullptr, release(); }

  const std::shared_ptr<Storages>& storages() const { return storages_; }
  // Whether the tensor, or storage, is state.
  bool knows(py::handle tensor) const { return StateStorage::of(storages_->find(tensor)); }
  // The state tensor whose Python object is at this address. None if it has died or is no longer state.
  py::object tensor(PyObject* identity) const;

  // Makes the tensors state. Returns the bytes of those that were not state before.
  Bytes adopt(const py::iterable& tensors, budget::Kind kind);
  // Lets a tensor move with the state whose storage it is on. Returns false if the storage is not state.
  bool adopt_view(py::handle tensor);
  void adopt_gradients(const py::iterable& parameters);
  // Turns CPU tensors that share one storage into the device's state, which starts evicted, in a host copy.
  void adopt_from_cpu(const py::list& tensors, budget::Kind kind);
  // Drops every weak reference to the tensor. It stays where it is until it is adopted again.
  void forget(py::handle tensor);
  void release();

  // Fetches the tensors and keeps them on the device, in place of those locked before. Past the first, those
  // that do not fit in `room` are left where they are. Whether a use `writes` matters only to the plan.
  void lock(const py::iterable& tensors, Bytes room, bool writes, bool in_backward);
  // Called after an assignment to a state tensor's `data`. Adopts the new storage, and keeps it locked if the
  // old one was, or else makes room for the next assignment.
  void take_new_data(py::handle tensor, bool in_backward);
  // See StatePolicy. Up to `harmless_tensors` other tensors on each storage do not count as holders.
  void prepare_for_holders(const py::iterable& tensors, size_t harmless_tensors);
  // Outside a step: evicts all that is not held. With `only_misplaced`, just the state that counts as
  // resident though its memory is not the device's: an overflow block, or the host copy that another budget
  // made.
  void evict(bool only_misplaced);
  // Whether anything but its own tensors can reach the memory of this state.
  bool is_held(py::handle tensor) const;
  // Whether any locked state has tensors on it that the engine has not been given.
  bool has_views_of_locked() const;
  // Returns all state's storages and ends their write watches, before a CUDA graph is captured.
  py::list all_storages() const;

 private:
  HandleRef add_storage(const py::object& storage, budget::Kind kind, const StorageMemory* on_host = nullptr);
  void register_alias(py::handle tensor, const HandleRef& handle);
  bool is_in_use_elsewhere();
  bool is_outdated(const StateStorage& record) const;
  HandleRef refresh(py::handle tensor, budget::Kind kind = budget::kOther);

  std::shared_ptr<Swapper> swapper_;
  std::shared_ptr<Storages> storages_;
  bool has_misplaced_ = false;
  std::chrono::steady_clock::time_point in_use_until_;  // see `is_in_use_elsewhere`
};

}  // namespace stepkit::torch
