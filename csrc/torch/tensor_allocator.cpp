// Puts the allocator under PyTorch's CPU tensors. PyTorch has no hook for that, but its library libc10 gets
// their memory from posix_memalign, and gives it to free.
#include <pybind11/stl.h>

#include <cerrno>
#include <cstdlib>

#include "memory/allocator.h"
#include "memory/import_slots.h"
#include "memory/overflow.h"
#include "python/ledger.h"
#include "python/waiting_threads.h"
#include "torch/tensor_allocator.h"

namespace stepkit::torch {
namespace {

using memory::Allocator;
using memory::Overflow;
using memory::Owner;

int allocate_tensor(void** result, size_t alignment, size_t bytes) {
  Allocator& allocator = *Allocator::if_started();
  void* data = Overflow::instance().allocate(bytes, alignment);
  if (!data) data = allocator.allocate(bytes, alignment, Owner::kTensor, false);
  if (!data) {
    if (const int error = posix_memalign(&data, alignment, bytes)) return error;
    if (bytes > 0 && !allocator.count_malloced(data, bytes)) return std::free(data), ENOMEM;
  }
  *result = data;
  return 0;
}

// Replaces libc10's `free`, so it also gets tensors older than the allocator, and memory that is no tensor's.
void free_tensor(void* data) {
  if (Overflow::instance().release(data)) return;
  if (!Allocator::if_started()->release(data, Owner::kTensor)) std::free(data);
}

// Redirects libc10's allocations. Returns the reason for a failure, or an empty string. `free` is redirected
// first, since other threads may be allocating.
std::string serve_torch() {
  Allocator::instance();
  return memory::redirect_imports("libc10.so",
                                  {{"free", reinterpret_cast<void*>(free_tensor)},
                                   {"posix_memalign", reinterpret_cast<void*>(allocate_tensor)}});
}

// Leaked: at exit the interpreter is gone.
python::Ledger& foreign_storages() {
  static auto& all = *new python::Ledger([](int64_t change) { Allocator::instance().count_foreign(change); });
  return all;
}

}  // namespace

bool count_storage(py::handle storage, Address data, int64_t bytes) {
  // A weight that keeps its misalignment starts a little way into its block.
  const bool is_counted = Allocator::instance().counts_tensor(data - data % 64);
  if (!is_counted) Overflow::instance().keep_pages(data);
  const bool is_new = !is_counted && !foreign_storages().has(storage);
  is_counted ? stop_counting(storage) : foreign_storages().enter(storage, bytes, 0);
  return is_new;
}

void stop_counting(py::handle storage) { foreign_storages().remove(storage); }

void bind_tensor_allocator(py::module_& module) {
  module.def("serve_torch", serve_torch);
  py::class_<Overflow, std::unique_ptr<Overflow, py::nodelete>>(module, "Overflow", py::module_local())
      .def_static("instance", &Overflow::instance, py::return_value_policy::reference)
      .def("open", &Overflow::open, "directory"_a, "tolerance"_a)
      .def("set_limit", &Overflow::set_limit, "bytes"_a, "growth"_a = 0)
      .def("is_copy_on_write", &Overflow::is_copy_on_write, "data"_a)
      .def("must_move", &Overflow::must_move)
      .def("move_if_others_wait",
           [](Overflow& self) { python::other_threads_only_wait() ? self.move_after_fork() : void(); })
      .def("set_mapping", &Overflow::set_mapping, "data"_a, "bytes"_a)
      .def("live_bytes", &Overflow::live_bytes)
      .def("catch_up", &Overflow::catch_up)
      .def("close", &Overflow::close);
  module.def("drop_unwritten_pages", memory::drop_unwritten_pages, "data"_a, "bytes"_a);
  module.def(
      "counts_storage",
      [](py::handle storage, Address data) {
        return foreign_storages().has(storage) || Allocator::instance().counts_tensor(data);
      },
      "storage"_a, "data"_a);
  module.def("count_storage", count_storage, "storage"_a, "data"_a, "bytes"_a);
}

}  // namespace stepkit::torch
