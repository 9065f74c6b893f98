#pragma once

#include "swap/planner/problem.h"

namespace stepkit::swap {

// No plan is faster.
double lower_bound_ms(const Problem& problem);

}  // namespace stepkit::swap
