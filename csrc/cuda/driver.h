// The few driver calls that the runtime has no harmless equivalent of. None of them loads or starts the
// driver.
#pragma once

#include "core/array.h"

namespace stepkit::cuda {

// This thread's context; null if it has none.
void* current_context();
void set_current_context(void* context);
// The device of this thread's context, or kCpu.
Device context_device();

}  // namespace stepkit::cuda
