#pragma once

#include <functional>

#include "swap/engine/tier.h"

namespace stepkit::swap {

// Copies one extent, on a background thread.
using Transfer = std::function<void(bool outward, Extent extent, Address memory)>;

// A tier with one thread each way.
std::unique_ptr<Tier> make_threaded_tier(Transfer transfer, std::function<Home(Bytes)> map);
// The same, over a spill file.
std::unique_ptr<Tier> make_spill_tier(const std::string& directory);

}  // namespace stepkit::swap
