#pragma once

#include "swap/engine/tier.h"

namespace stepkit::swap {

// Pinned host memory, with a copy stream each way.
std::unique_ptr<Tier> make_pinned_tier(Device device);

}  // namespace stepkit::swap
