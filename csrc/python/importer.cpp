#include "python/importer.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "core/errors.h"
#include "python/gil.h"

namespace stepkit::python {
namespace {

// Never released, because the interpreter may be gone when static objects are destroyed.
py::handle framework_lookup;

// A view of freed storage points at null plus its offset. Only low addresses pay for the system call, and
// the limit is lowered where the heap itself is low.
bool is_near_null(const ArrayView& view) {
  constexpr Address kLow = Address{1} << 32;
  static const Address suspect = reinterpret_cast<Address>(sbrk(0)) < kLow ? Address{1} << 22 : kLow;
  if (view.data >= suspect) return false;
  const auto page = static_cast<Address>(getpagesize());
  unsigned char resident;
  return mincore(reinterpret_cast<void*>(view.data / page * page), 1, &resident) != 0;
}

// The kinds are NumPy's letters, and 'B' for bfloat16.
DType dtype_of(char kind, int64_t size) {
  const auto pick = [size](DType one, DType two, DType four, DType eight) {
    return size == 4 ? four : size == 2 ? two : size == 8 ? eight : size == 1 ? one : DType::kNone;
  };
  constexpr DType kNone = DType::kNone;
  switch (kind) {
    case 'f':
      return pick(kNone, DType::kFloat16, DType::kFloat32, DType::kFloat64);
    case 'B':
      return pick(kNone, DType::kBFloat16, kNone, kNone);
    case 'c':
      return size == 16 ? DType::kComplex128 : pick(kNone, kNone, DType::kComplex32, DType::kComplex64);
    case 'i':
      return pick(DType::kInt8, DType::kInt16, DType::kInt32, DType::kInt64);
    case 'u':
      return pick(DType::kUInt8, DType::kUInt16, DType::kUInt32, DType::kUInt64);
    case 'b':
      return pick(DType::kBool, kNone, kNone, kNone);
    default:
      return kNone;
  }
}

DType dtype_of(const dlpack::Tensor& tensor) {
  constexpr char kKindOfCode[] = "iuf?Bcb";
  if (tensor.type_code > dlpack::kBool || tensor.type_lanes != 1 || tensor.type_bits % 8) return DType::kNone;
  return dtype_of(kKindOfCode[tensor.type_code], tensor.type_bits / 8);
}

[[noreturn]] void refuse_dtype(py::handle array) {
  const std::string dtype = py::str(py::getattr(array, "dtype", py::str("unknown")));
  throw UnreadableError(concat("has dtype ", dtype,
                               "; expected float16, bfloat16, float32, float64, or a complex, ",
                               "integer or bool type, in this machine's byte order"));
}

[[noreturn]] void refuse_read_only() {
  throw ValueError("is read-only; expected an array that can be written");
}

int64_t count_elements(const ArrayView& view) {
  int64_t count = 1;
  bool overflowed = false;
  for (int axis = 0; axis < view.ndim; ++axis) {
    if (view.shape[axis] == 0) return 0;
    overflowed |= view.shape[axis] < 0 || __builtin_mul_overflow(count, view.shape[axis], &count);
  }
  // Only a broadcast view comes near this. The margin keeps sums of byte counts from overflowing.
  if (overflowed || count > int64_t{1} << 44) throw ValueError("has more than 2^44 elements");
  return count;
}

Address word_at(Address address) {
  Address word;
  std::memcpy(&word, reinterpret_cast<const void*>(address), sizeof word);
  return word;
}

bool is_true(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result).ptr() == Py_True;
}

}  // namespace

void Importer::set_lookup(py::object lookup) { framework_lookup = lookup.release(); }

const dlpack::Exchange* Importer::exchange_in(py::handle capsule) {
  constexpr const char* kName = "dlpack_exchange_api";
  if (!PyCapsule_IsValid(capsule.ptr(), kName)) return nullptr;
  auto* table = static_cast<const dlpack::Exchange*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  while (table && table->major != dlpack::kMajorVersion) table = table->older;
  return table && table->borrow ? table : nullptr;
}

Importer::Importer(PyTypeObject* type) : type_(type) {
  const py::handle type_object(reinterpret_cast<PyObject*>(type));
  const py::object found = call_python(py::reinterpret_borrow<py::object>(framework_lookup), type_object);
  if (py::isinstance<py::str>(found)) throw TypeError(found.cast<std::string>());
  framework_ = found;
  const auto [exchange, is_numpy, writable, lazy_signs, resizable, storage_offsets, refusal] =
      call_python(framework_.attr("traits"), type_object)
          .cast<std::tuple<py::object, bool, bool, bool, bool, decltype(storage_offsets_), std::string>>();
  if (!refusal.empty()) throw UnreadableError(refusal);
  exchange_ = exchange_in(exchange);
  is_numpy_ = is_numpy;
  writable_ = writable;
  resizable_ = resizable;
  storage_offsets_ = storage_offsets;
  if (lazy_signs) is_neg_ = type_object.attr("is_neg");
}

void Importer::read(py::handle array, unsigned access, ArrayView& view) {
  if ((access & kWrite) && !writable_) {
    throw TypeError(concat("is a ", framework_.attr("name").cast<std::string>(),
                           " array, which is immutable; expected an array that can be written"));
  }
  if (is_numpy_) return read_numpy(array, access, view);
  if (exchange_) {
    dlpack::Tensor tensor;
    if (exchange_->borrow(array.ptr(), &tensor) != 0) explain(array, py::error_already_set().value());
    read_tensor(array, tensor, view);
  } else {
    read_tensor(array, export_tensor(array, access), view);
  }
  if (access & (is_float(view.dtype) ? kSigns : kSigns | kSignsLater)) check_signs(array, view.dtype);
}

bool Importer::is_negated(py::handle array) const {
  return is_neg_ && is_true(never_unwinding([&] { return PyObject_CallOneArg(is_neg_.ptr(), array.ptr()); }));
}

void Importer::read_numpy(py::handle object, unsigned access, ArrayView& view) {
  if (!py::isinstance<py::array>(object)) {  // a NumPy scalar
    if (access & kWrite) refuse_read_only();
    object = owners_.emplace_back(object.attr("__array__")());
  }
  const auto array = py::reinterpret_borrow<py::array>(object);
  if (const py::dtype dtype = array.dtype(); !dtype.is(last_numpy_dtype_)) {
    const bool is_bfloat16 = dtype.kind() == 'V' && dtype.attr("name").cast<std::string>() == "bfloat16";
    last_dtype_ = dtype_of(is_bfloat16 ? 'B' : dtype.kind(), dtype.itemsize());
    if (last_dtype_ == DType::kNone || !dtype.attr("isnative").cast<bool>()) refuse_dtype(array);
    last_numpy_dtype_ = dtype;
  }
  if ((access & kWrite) && !array.writeable()) refuse_read_only();
  const auto data = reinterpret_cast<Address>(array.data());
  view = {data, array.shape(), array.strides(), 1, 0, static_cast<int>(array.ndim()), last_dtype_, kCpu};
  view.count = count_elements(view);
}

// The capsule is left unconsumed, so its own destructor releases the array.
const dlpack::Tensor& Importer::export_tensor(py::handle array, unsigned access) {
  try {
    owners_.push_back(call_python(framework_.attr("export"), array));
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    explain(array, error.value());
  }
  PyObject* capsule = owners_.back().ptr();
  if (PyCapsule_IsValid(capsule, "dltensor")) {
    return *static_cast<const dlpack::Tensor*>(PyCapsule_GetPointer(capsule, "dltensor"));
  }
  constexpr const char* kVersioned = "dltensor_versioned";
  if (!PyCapsule_IsValid(capsule, kVersioned))
    throw TypeError("has a __dlpack__ that returns no DLPack capsule");
  const auto& versioned =
      *static_cast<const dlpack::VersionedTensor*>(PyCapsule_GetPointer(capsule, kVersioned));
  if (versioned.major != dlpack::kMajorVersion) {
    throw TypeError(concat("uses DLPack ", versioned.major, "; expected version ", dlpack::kMajorVersion));
  }
  if (access & kWrite) {
    if (versioned.flags & dlpack::kReadOnly) refuse_read_only();
    if (versioned.flags & dlpack::kIsCopy)
      throw ValueError("exports only a copy of itself, so it cannot be written");
  }
  return versioned.tensor;
}

void Importer::read_tensor(py::handle array, const dlpack::Tensor& tensor, ArrayView& view) const {
  const DType dtype = dtype_of(tensor);
  if (dtype == DType::kNone) refuse_dtype(array);
  const Address data = reinterpret_cast<Address>(tensor.data) + tensor.byte_offset;
  view = {data, tensor.shape, tensor.strides, item_size(dtype), 0, tensor.ndim, dtype, kCpu};
  view.count = count_elements(view);
  const bool on_gpu = tensor.device_type == dlpack::kCuda || tensor.device_type == dlpack::kCudaManaged;
  if (on_gpu && tensor.device_id >= 0 && tensor.device_id <= kLastDevice) {
    view.device = tensor.device_id;
  } else if (tensor.device_type != dlpack::kHost && tensor.device_type != dlpack::kCudaPinned) {
    const std::string device = py::str(py::getattr(array, "device", py::str("another kind of device")));
    throw UnreadableError(concat("is on ", device, "; expected the CPU or a CUDA device"));
  }
  if (view.count == 0 || is_inside_storage(array, view)) return;
  check_storage(array);
  if (is_near_null(view)) explain(array, py::str("it has no memory behind it"));
}

// A PyTorch tensor keeps its shape when its storage is made smaller. This reads only objects that the export
// has just brought into the cache. If it cannot tell, it returns false, and the slow check decides.
inline bool Importer::is_inside_storage(py::handle array, const ArrayView& view) const {
  if (!storage_offsets_) return false;
  const auto& [to_tensor, to_storage, to_data, to_bytes] = *storage_offsets_;
  const Address storage = word_at(word_at(reinterpret_cast<Address>(array.ptr()) + to_tensor) + to_storage);
  if (!storage) return false;
  int64_t span = view.count;
  if (view.strides) {
    span = 1;
    for (int axis = 0; axis < view.ndim; ++axis) span += (view.shape[axis] - 1) * view.strides[axis];
  }
  const Address data = word_at(storage + to_data);
  return data && view.data + static_cast<Address>(span * view.unit) <= data + word_at(storage + to_bytes);
}

// It throws no UnreadableError, since callers would then leave the work to PyTorch, which does not check.
void Importer::check_storage(py::handle array) const {
  if (!resizable_) return;
  const py::object shortfall = call_python(framework_.attr("shortfall"), array);
  if (shortfall.is_none()) return;
  const auto [needed, present] = shortfall.cast<std::pair<int64_t, int64_t>>();
  if (present == 0) throw TypeError("has no memory behind it, because its storage has been freed");
  throw ValueError(concat("needs ", needed, " bytes, but its storage has been shrunk to ", present));
}

void Importer::check_signs(py::handle array, DType dtype) const {
  if (is_negated(array)) {
    throw TypeError(
        "has the negative bit set, so its memory holds the opposite values; use its resolve_neg()");
  }
  if (is_neg_ && is_complex(dtype) && call_python(array.attr("is_conj")).ptr() == Py_True) {
    throw TypeError("has the conjugate bit set, so its memory holds other values; use its resolve_conj()");
  }
}

void Importer::explain(py::handle array, py::handle error) const {
  check_storage(array);
  throw UnreadableError(call_python(framework_.attr("explain"), array, error).cast<std::string>());
}

}  // namespace stepkit::python
