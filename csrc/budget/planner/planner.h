#pragma once

#include "budget/trace.h"

namespace stepkit::budget {

struct Forecast {
  Plan plan;
  Timeline timeline;  // simulated
  double lower_bound_ms;
  double drag_ms = 0;     // by which copies slow the ops, beyond the stalls
  double logging_ms = 0;  // to write the calls down, where the trace's times leave that out

  double predicted_ms() const { return timeline.total_ms + drag_ms + logging_ms; }
};

// Keeps, swaps or recomputes each buffer. If it may swap, it throws BudgetError only if some op's buffers and
// other bytes do not fit. The same input gives the same plan.
Forecast make_plan(const Trace& trace, Limits limits, Link link);

// The same with no regard to the trace's calls.
Forecast plan_swaps(const Trace& trace, Limits limits, Link link);

// The same plan, with each copy in started as late as is safe on a link several times slower. That leaves
// room for memory that the trace does not know of.
Forecast postpone_fetches(const Trace& trace, Forecast forecast, Limits limits, Link link);

}  // namespace stepkit::budget
