// The parts of the DLPack 1.x binary interface that stepkit reads.
#pragma once

#include <cstdint>

namespace stepkit::dlpack {

enum DeviceType : int32_t { kHost = 1, kCuda = 2, kCudaPinned = 3, kCudaManaged = 13 };
enum TypeCode : uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kComplex = 5, kBool = 6 };
enum Flag : uint64_t { kReadOnly = 1, kIsCopy = 2 };

inline constexpr uint32_t kMajorVersion = 1;

struct Tensor {
  void* data;
  int32_t device_type;
  int32_t device_id;
  int32_t ndim;
  uint8_t type_code;
  uint8_t type_bits;
  uint16_t type_lanes;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset;
};

// In a capsule named "dltensor".
struct ManagedTensor {
  Tensor tensor;
  void* owner;
  void (*deleter)(ManagedTensor*);
};

// In a capsule named "dltensor_versioned".
struct VersionedTensor {
  uint32_t major;
  uint32_t minor;
  void* owner;
  void (*deleter)(VersionedTensor*);
  uint64_t flags;
  Tensor tensor;
};

// In a capsule named "dlpack_exchange_api". The functions return 0, or set a Python error.
struct Exchange {
  uint32_t major;
  uint32_t minor;
  const Exchange* older;
  void* unused[3];                           // allocation, and owning conversions both ways
  int (*borrow)(void* object, Tensor* out);  // may be null
  int (*current_stream)(int32_t device_type, int32_t device_id, void** out);
};

}  // namespace stepkit::dlpack
