// Where a PyTorch storage's memory comes from.
//
// Python shows only a storage's address and size. That cannot tell memory which PyTorch owns from a NumPy
// array's, and cannot give a storage other memory. So this file uses the fields of PyTorch's
// own object. It finds them in a probe whose values are known, and refuses a release that has them elsewhere.
#pragma once

#include <pybind11/stl.h>

#include <algorithm>
#include <cstring>

#include "python/swapper.h"

namespace stepkit::torch {

using namespace python;

// The fields that follow StorageMemory in c10::StorageImpl, since PyTorch 2.13. One of the flags says that
// there is a `materializer`, which PyTorch then calls and clears before it gives an address to write to.
struct StorageChecks {
  uint8_t flags[8];
  void (*materializer)(void* storage);
};

// The fields of c10::StorageImpl that describe its memory, in the same layout.
struct StorageMemory {
  void* data;
  void (*deleter)(void*);
  void* context;  // what the deleter is called with. An allocator's own memory has `data` here
  int64_t device;
  int64_t bytes;

  // Valid only on the fields inside a real storage, and not on a copy of them.
  StorageChecks& checks() { return *reinterpret_cast<StorageChecks*>(this + 1); }
  bool is_allocator_s_own() const { return data == context; }
  // False after `resize_`, `share_memory_`, or sending a GPU's tensor to another process.
  bool is_same(const StorageMemory& other) const {
    return data == other.data && deleter == other.deleter && context == other.context && bytes == other.bytes;
  }
};

// Memory that no storage has at the moment. It is freed with this object.
class LooseMemory {
 public:
  LooseMemory() = default;
  // Leaves the storage empty.
  explicit LooseMemory(StorageMemory& storage) : own_{nullptr, storage.deleter, nullptr, 0, 0} {
    exchange(storage);
  }
  // Wraps memory that `owner` keeps alive. A storage that is given it keeps its allocator, so PyTorch treats
  // it as the device's memory, and can resize it.
  LooseMemory(std::shared_ptr<void> owner, void* data, int64_t bytes)
      : own_{data, release_owner, new std::shared_ptr<void>(std::move(owner)), 0, bytes} {}
  LooseMemory(LooseMemory&& other) noexcept { std::swap(own_, other.own_); }
  LooseMemory& operator=(LooseMemory&& other) noexcept { return std::swap(own_, other.own_), *this; }
  ~LooseMemory() {
    if (own_.context) own_.deleter(own_.context);
  }

  // The storage keeps its device.
  void exchange(StorageMemory& storage) {
    own_.device = storage.device;
    std::swap(own_, storage);
  }
  const StorageMemory& fields() const { return own_; }
  static void release_owner(void* owner) { delete static_cast<std::shared_ptr<void>*>(owner); }

 private:
  StorageMemory own_{};
};

class StorageLayout {
 public:
  // `names` is stepkit.torch._compat.private.
  explicit StorageLayout(const py::object& names)
      : impl_name_(names.attr("storage_impl_name")), is_private_file_(names.attr("is_private_file")) {
    const py::object tensor = names.attr("storage_probe")();
    py::object storage = tensor.attr("untyped_storage")();
    references_of_tensors_ = storage.ref_count() - 1;
    const auto data = reinterpret_cast<void*>(storage.attr("data_ptr")().cast<Address>());
    const auto is_found = [&] {
      const StorageMemory& found = memory_of(storage);
      return found.data == data && found.context == data &&
             found.bytes == storage.attr("nbytes")().cast<int64_t>();
    };
    while (offset_ <= kLastOffset && !is_found()) offset_ += sizeof(void*);
    const auto impl = py::getattr(tensor, names.attr("tensor_impl_name")).cast<Address>();
    while (tensor_offset_ <= kLastOffset && reinterpret_cast<Address>(impl_of(tensor)) != impl)
      tensor_offset_ += sizeof(void*);
    while (tensor_offset_ <= kLastOffset && storage_offset_ <= kLastOffset &&
           storage_under(tensor) != storage_impl_of(storage))
      storage_offset_ += sizeof(void*);
    const py::object slice = storage[py::slice(0, 1, 1)];
    const auto users = names.attr("storage_use_count")(py::getattr(storage, impl_name_)).cast<size_t>();
    if (std::max({offset_, tensor_offset_, storage_offset_}) > kLastOffset ||
        users_of(storage_impl_of(storage)) != users)
      names.attr("refuse_storage_layout")();

    if (memory_of(slice).context == storage_impl_of(storage)) slice_deleter_ = memory_of(slice).deleter;
    storage = py::object();
    users_with_one_slice_ = users_of(memory_of(slice).context) - 1;

    for (const auto& [object, borrower] :
         names.attr("borrowing_probes")().cast<std::vector<std::pair<py::object, py::object>>>()) {
      const StorageMemory& borrowed = memory_of(borrower);
      const auto* lender = static_cast<const Lender*>(borrowed.context);
      if (lender->data != borrowed.data || lender->object != object.ptr()) continue;
      lender_deleter_ = borrowed.deleter;
      lender_kinds_.push_back(lender->kind);
    }
    find_materializer(names);
    find_version(names);
  }

  // The index in StorageChecks::flags that marks a materializer. Nothing if this PyTorch has none.
  std::optional<size_t> materializer_flag;

  StorageMemory& memory_of(py::handle storage) const { return memory_at(storage_impl_of(storage)); }

  // The memory of a tensor's storage, found without making a Python object. Null if it has no storage.
  const StorageMemory* memory_under(py::handle tensor) const {
    void* const impl = storage_under(tensor);
    return impl ? &memory_at(impl) : nullptr;
  }

  // The storage's c10::StorageImpl. Given that, `memory_at` and `tensors_on` need no Python.
  void* storage_impl_of(py::handle storage) const {
    return PyLong_AsVoidPtr(py::getattr(storage, impl_name_).ptr());
  }
  StorageMemory& memory_at(void* impl) const {
    return *reinterpret_cast<StorageMemory*>(static_cast<char*>(impl) + offset_);
  }
  // Slices of the storage count as tensors.
  static size_t tensors_on(void* impl) { return users_of(impl) - 1; }
  // The addresses that a running method of the tensor has on its stack: that of the at::Tensor inside the
  // Python object, and that of its TensorImpl.
  std::array<Address, 2> addresses_of(py::handle tensor) const {
    return {reinterpret_cast<Address>(tensor.ptr()) + tensor_offset_,
            reinterpret_cast<Address>(impl_of(tensor))};
  }
  // How often a tensor has been written. Nothing for an inference tensor, or before any layout has been made.
  static std::optional<int64_t> version_of(py::handle tensor) {
    const auto [to_impl, to_counter] = version_offsets_;
    char* const counter = to_counter ? field_of(field_of(tensor.ptr(), to_impl), to_counter) : nullptr;
    if (!counter) return std::nullopt;
    return __atomic_load_n(reinterpret_cast<uint32_t*>(counter + 2 * sizeof(void*)), __ATOMIC_RELAXED);
  }
  // The C++ references to a tensor, without that of its Python object.
  size_t cpp_references(py::handle tensor) const { return users_of(impl_of(tensor)) - 1; }
  // Whether C++ has a weak reference to the tensor, as autocast's cache has to each weight that it has cast.
  // The weak count follows the strong count in memory. It includes one for the tensor itself, and its top bit
  // is a flag.
  bool has_weak_reference(py::handle tensor) const {
    return (users_of(static_cast<char*>(impl_of(tensor)) + sizeof(uint32_t)) & INT32_MAX) > 1;
  }
  // The references to a storage's or tensor's Python object, without the one that PyTorch keeps while the
  // object has `cpp_users`.
  Py_ssize_t python_references(py::handle object, size_t cpp_users) const {
    return object.ref_count() - (cpp_users > 0 ? references_of_tensors_ : 0);
  }

  // For the memory of a storage that `is_sole_owner`: whether it is a part of a file's private mapping.
  bool is_part_of_file(const StorageMemory& own) const {
    return own.deleter == slice_deleter_ && !memory_at(own.context).is_allocator_s_own();
  }

  // Whether the storage is the only way to its memory. It is not for a DLPack import, for memory that other
  // processes share, or while the program keeps the NumPy array that it was made from.
  bool is_sole_owner(py::handle storage) const {
    const StorageMemory& own = memory_of(storage);
    if (own.is_allocator_s_own() || own.deleter == LooseMemory::release_owner) return true;
    if (own.deleter == lender_deleter_) {
      const Lender& lender = *static_cast<const Lender*>(own.context);
      return std::count(lender_kinds_.begin(), lender_kinds_.end(), lender.kind) &&
             is_unreachable(lender.object);
    }
    if (own.deleter != slice_deleter_) return false;
    // Checkpoints are loaded as slices of a storage that maps the file.
    const StorageMemory& whole = memory_at(own.context);
    if (whole.context == whole.data) return users_of(own.context) <= users_with_one_slice_;
    return is_private_file_(reinterpret_cast<Address>(own.context)).cast<bool>();
  }

 private:
  static constexpr size_t kLastOffset = 4 * sizeof(void*);

  void find_materializer(const py::object& names) {
    const py::object tensor = names.attr("storage_probe")();
    const StorageChecks& now = memory_of(tensor.attr("untyped_storage")()).checks();
    const StorageChecks before = now;
    names.attr("lazy_clone")(tensor);
    const uint8_t* const changed = std::mismatch(now.flags, std::end(now.flags), before.flags).first;
    if (!before.materializer && now.materializer && changed != std::end(now.flags))
      materializer_flag = changed - now.flags;
  }

  // The version counter is the first pointer after the storage that a tensor shares with its detached alias.
  void find_version(const py::object& names) const {
    const auto [tensor, alias, version] =
        names.attr("version_probe")().cast<std::tuple<py::object, py::object, int64_t>>();
    for (size_t at = storage_offset_ + sizeof(void*); at <= storage_offset_ + kLastOffset;
         at += sizeof(void*)) {
      const char* const field = field_of(impl_of(tensor), at);
      if (!field || field != field_of(impl_of(alias), at)) continue;
      version_offsets_ = {tensor_offset_, at};
      if (version_of(tensor) == version) return;
      break;
    }
    version_offsets_ = {};
    names.attr("refuse_storage_layout")();
  }

  // The context of a storage from `from_numpy` or `frombuffer`: an address, and a std::function that refers
  // to the Python object.
  struct Lender {
    void* data;
    PyObject* object;
    void* padding;
    void* kind;
  };

  // Whether only one reference leads to an array or a bytearray, and to each array that it is a view of.
  static bool is_unreachable(PyObject* object) {
    for (; Py_REFCNT(object) == 1; object = py::getattr(object, "base").ptr()) {
      if (PyByteArray_CheckExact(object) || PyBytes_CheckExact(object)) return true;
      if (std::strcmp(Py_TYPE(object)->tp_name, "numpy.ndarray") != 0) return false;
      if (py::getattr(object, "flags").attr("owndata").cast<bool>()) return true;
    }
    return false;
  }

  static char* field_of(void* object, size_t offset) {
    return *reinterpret_cast<char**>(static_cast<char*>(object) + offset);
  }
  void* impl_of(py::handle tensor) const { return field_of(tensor.ptr(), tensor_offset_); }
  void* storage_under(py::handle tensor) const { return field_of(impl_of(tensor), storage_offset_); }
  // The strong reference count follows the pointer to the virtual table. It is polled too often to ask Python
  // for it.
  static size_t users_of(void* impl) {
    return __atomic_load_n(reinterpret_cast<uint32_t*>(static_cast<char*>(impl) + sizeof(void*)),
                           __ATOMIC_ACQUIRE);
  }

  py::object impl_name_, is_private_file_;
  size_t offset_ = 0, tensor_offset_ = sizeof(PyObject), storage_offset_ = 0;
  static inline std::pair<size_t, size_t> version_offsets_{};  // to the TensorImpl, then its counter
  void (*slice_deleter_)(void*) = nullptr;
  void (*lender_deleter_)(void*) = nullptr;
  std::vector<void*> lender_kinds_;
  Py_ssize_t references_of_tensors_ = 0;
  size_t users_with_one_slice_ = 0;
};

}  // namespace stepkit::torch
