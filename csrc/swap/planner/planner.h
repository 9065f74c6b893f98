#pragma once

#include "swap/trace.h"

namespace stepkit::swap {

struct Forecast {
  Plan plan;
  Timeline timeline;  // the simulator's
  double lower_bound_ms;
};

// Throws BudgetError if some op's buffers and other bytes do not fit, and otherwise always finds a plan. The
// same input gives the same plan.
Forecast make_plan(const Trace& trace, Limits limits, Link link);

}  // namespace stepkit::swap
