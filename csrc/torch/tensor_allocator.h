// The count of PyTorch's tensors on the CPU, for the storages that stepkit's allocator has not served.
#pragma once

#include "core/array.h"
#include "python/bindings.h"

namespace stepkit::torch {

// Makes sure that a storage is in the count, though it may be older than the allocator or mapped from a file.
// That lasts until it dies, or until `stop_counting` says that it has given its memory up.
// Returns whether the count has grown.
bool count_storage(py::handle storage, Address data, int64_t bytes);
void stop_counting(py::handle storage);

}  // namespace stepkit::torch
