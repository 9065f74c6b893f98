// Tells whether the program may have written to a storage, without reading its memory.
#pragma once

#include <mutex>

#include "torch/storage.h"

namespace stepkit::torch {

// For copy-on-write, PyTorch *materializes* a storage as soon as anything asks for an address to write to: a
// kernel, an extension, `data_ptr`, an export. A watch sees whether that has happened. So it sees a write as
// soon as the write is queued, through whichever tensor and in whichever stream.
//
// A GPU's kernels over lists of tensors do not ask; see stepkit.torch._compat.list_writes.
class WriteWatch {
 public:
  // The storage's memory is a host copy, and `tensor` is on it.
  WriteWatch(const Storage& record, py::handle tensor) : record_(record), writable_(record.memory()) {
    const std::optional<size_t> flag = record.storages->layout.materializer_flag;
    if (!flag) {
      make_copy_on_write(tensor);
    } else if (StorageChecks& checks = record.memory().checks(); !checks.materializer) {
      checks.materializer = do_nothing, checks.flags[*flag] = 1;
    }
  }
  WriteWatch(const WriteWatch&) = delete;
  ~WriteWatch() { stop(); }

  bool is_untouched() const {
    StorageMemory& memory = record_.memory();
    return copy_on_write_ ? memory.is_same(*copy_on_write_)
                          : memory.is_same(writable_) && memory.checks().materializer == do_nothing;
  }
  // False once the program has given the storage other memory.
  bool has_same_memory() const { return is_untouched() || record_.memory().is_same(writable_); }

 private:
  static void do_nothing(void*) {}

  // For a PyTorch without materializers: makes the storage really copy-on-write, with no other sharer, so
  // that nothing is ever copied. PyTorch allows that only for memory whose context is its address.
  void make_copy_on_write(py::handle tensor) {
    StorageMemory& memory = record_.memory();
    writable_.deleter = release, writable_.context = memory.data;
    {
      const std::lock_guard lock(owners().mutex);
      owners().by_address.emplace(writable_.data, LooseMemory(memory));
    }
    memory = writable_;
    try {
      record_.storages->lazy_clone(tensor);
    } catch (...) {
      stop();
      throw;
    }
    if (memory.data == writable_.data && !memory.is_same(writable_)) copy_on_write_ = memory;
  }

  // The original memory of each storage that was made copy-on-write. Any thread may free it, as by `resize_`.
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

  void stop() {
    const py::error_scope pending;
    if (!stolen(PyObject_CallMethod(record_.object.ptr(), "data_ptr", nullptr))) PyErr_Clear();
    if (writable_.deleter != release || !record_.memory().is_same(writable_)) return;
    record_.memory().context = nullptr;
    take(writable_.data).exchange(record_.memory());
  }

  const Storage& record_;
  StorageMemory writable_;  // the storage's fields once it has been materialized
  std::optional<StorageMemory> copy_on_write_;
};

}  // namespace stepkit::torch
