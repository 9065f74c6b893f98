#pragma once

#include "budget/trace.h"

namespace stepkit::budget {

// Runs a plan against a clock, and throws a ValueError at the first rule that the plan breaks. The simulator
// shares no code with the planner, whose plans it checks.
Timeline simulate(const Trace& trace, const Plan& plan, Limits limits, Link link);

}  // namespace stepkit::budget
