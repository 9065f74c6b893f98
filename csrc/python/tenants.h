// The tensors that share one buffer of state: a stepkit.torch._state.Tenants.
#pragma once

#include <pybind11/pybind11.h>

#include "python/callable.h"
#include "python/dlpack.h"
#include "swap/engine/homes.h"

namespace stepkit::python {

class Tenants {
 public:
  Tenants(py::object tenants, py::object storage)
      : tenants_(std::move(tenants)), storage_(std::move(storage)) {}

  const py::object& object() const { return tenants_; }
  // Where they point now.
  const py::object& storage() const { return storage_; }
  bool are_held() const { return tenants_.attr("are_held")(storage_).cast<bool>(); }
  bool seem_held() const { return tenants_.attr("seem_held")(storage_).cast<bool>(); }
  int64_t mark() const { return tenants_.attr("mark")(storage_).cast<int64_t>(); }

  // Python only prepares the move, so that Ctrl-C cannot leave it half made.
  void move_to(const py::object& storage) {
    const py::list moves = tenants_.attr("moves")(storage_, storage);
    for (const py::handle move : moves) py::setattr(move[py::int_(0)], "data", move[py::int_(1)]);
    storage_ = storage;
  }

  // A storage that keeps the home alive, and passes for the device's memory.
  py::object storage_in(const swap::Home& home, swap::Bytes bytes) const {
    struct Export {
      dlpack::ManagedTensor managed;
      swap::Home home;
      int64_t size, stride;
    };
    const auto [type, id] = tenants_.attr("dlpack_device").cast<std::pair<int32_t, int32_t>>();
    auto* made = new Export{{}, home, bytes, 1};
    made->managed = {{home.get(), type, id, 1, dlpack::kUInt, 8, 1, &made->size, &made->stride, 0},
                     made,
                     [](dlpack::ManagedTensor* self) { delete static_cast<Export*>(self->owner); }};
    // Whoever takes the tensor renames the capsule.
    const py::object capsule = checked(PyCapsule_New(&made->managed, "dltensor", [](PyObject* self) {
      if (!PyCapsule_IsValid(self, "dltensor")) return;
      auto* managed = static_cast<dlpack::ManagedTensor*>(PyCapsule_GetPointer(self, "dltensor"));
      managed->deleter(managed);
    }));
    return tenants_.attr("storage_of")(capsule);
  }

 private:
  py::object tenants_;
  py::object storage_;
};

}  // namespace stepkit::python
