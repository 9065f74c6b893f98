// Tells whether the program may have written to a storage, without reading its memory.
#pragma once

#include <dlfcn.h>

#include <mutex>

#include "torch/storage.h"

namespace stepkit::torch {

// It makes the storage copy-on-write, with no other sharer. PyTorch ends that state, and copies nothing, as
// soon as anything asks for an address to write to: a kernel, an extension, `data_ptr`, an export. So a write
// is seen when it is queued, through whichever tensor and in whichever stream.
//
// A GPU's kernels over lists of tensors do not ask; see stepkit.torch._compat.list_writes.
class WriteWatch {
 public:
  // The storage's memory is a host copy, and `tensor` is on it.
  WriteWatch(const Storage& record, py::handle tensor) : record_(record) {
    // Only memory whose deleter is called with its address can become copy-on-write.
    StorageMemory& memory = record.memory();
    writable_ = {memory.data, release, memory.data, memory.device, memory.bytes};
    {
      const std::lock_guard lock(owners().mutex);
      owners().by_address.emplace(writable_.data, LooseMemory(memory));
    }
    memory = writable_;
    try {
      const Entered unseen(record.storages->without_transforms());
      record.storages->lazy_clone(tensor);
    } catch (...) {
      stop();
      throw;
    }
    if (memory.is_same(writable_) || memory.data != writable_.data) return;
    untouched_ = memory;
    guard_materializer();
  }
  WriteWatch(const WriteWatch&) = delete;
  ~WriteWatch() { stop(); }

  // False once the program has given the storage other memory.
  bool has_same_memory() const { return is_untouched() || record_.memory().is_same(writable_); }

  bool is_untouched() const { return untouched_ && record_.memory().is_same(*untouched_); }

 private:
  // The memory as its storage had it before. The program can have it freed in any thread, as by `resize_`.
  struct Owners {
    std::mutex mutex;
    std::unordered_map<void*, LooseMemory> by_address;
  };
  static Owners& owners() {
    static Owners& all = *new Owners;  // leaked, since tensors are freed until the process ends
    return all;
  }
  static LooseMemory take(void* address) {
    const std::lock_guard lock(owners().mutex);
    return std::move(owners().by_address.extract(address).mapped());
  }
  static void release(void* address) { take(address); }

  // From PyTorch 2.13 the state is ended by a function, which the storage has two words after its memory.
  // `resize_` leaves that behind, and it would raise at the next write. So it is called only where it
  // applies.
  void guard_materializer() {
    using Materializer = void (*)(void* storage);
    static Materializer original = nullptr;
    static void (*shared_deleter)(void*) = untouched_->deleter;
    static const ptrdiff_t offset =
        reinterpret_cast<char*>(&record_.memory()) - static_cast<char*>(record_.impl());
    Materializer& found = reinterpret_cast<Materializer*>(&record_.memory() + 1)[1];
    Dl_info symbol;
    if (!original && dladdr(reinterpret_cast<void*>(found), &symbol) && symbol.dli_sname &&
        std::strstr(symbol.dli_sname, "materialize_cow"))
      original = found;
    if (!original || found != original) return;
    found = [](void* storage) {
      if (reinterpret_cast<StorageMemory*>(static_cast<char*>(storage) + offset)->deleter == shared_deleter)
        original(storage);
    };
  }

  void stop() {
    const py::error_scope pending;
    if (!stolen(PyObject_CallMethod(record_.object.ptr(), "data_ptr", nullptr))) PyErr_Clear();
    if (!record_.memory().is_same(writable_)) return;
    record_.memory().context = nullptr;
    take(writable_.data).exchange(record_.memory());
  }

  const Storage& record_;
  StorageMemory writable_{};
  std::optional<StorageMemory> untouched_;
};

}  // namespace stepkit::torch
