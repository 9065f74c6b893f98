#pragma once

#include "swap/planner/planner.h"

namespace stepkit::swap {

// The same plan, with each copy in started as late as is safe on a link several times slower. That leaves
// room for memory that the trace does not know of.
Forecast postpone_fetches(const Trace& trace, Forecast forecast, Limits limits, Link link);

}  // namespace stepkit::swap
