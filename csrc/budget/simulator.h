#pragma once

#include "budget/trace.h"

namespace stepkit::budget {

// Replays a plan, and throws a ValueError at the first rule that it breaks. It shares no code with the
// planner, whose plans it checks.
Timeline simulate(const Trace& trace, const Plan& plan, Limits limits, Link link);

}  // namespace stepkit::budget
