// What copying between a GPU and the host takes.
#pragma once

#include "cuda/device.h"

namespace stepkit::cuda {

// A stream that does not synchronise with the default one.
Stream create_stream(Device device);
// Waits for its work. Never throws.
void destroy_stream(Queue queue);

// Exactly this much page-locked memory, or 0 if the system refuses.
Address pin(size_t bytes, Device device);
// Never throws.
void unpin(Address memory, Device device);

void copy_async(Address dst, Address src, size_t bytes, Queue queue);

}  // namespace stepkit::cuda
