#pragma once

#include "budget/trace.h"

namespace stepkit::budget {

struct Forecast {
  Plan plan;
  Timeline timeline;  // simulated
  double lower_bound_ms;
  double drag_ms = 0;     // by which copies slow the ops, beyond the stalls
  double logging_ms = 0;  // to log the calls, if the trace's times do not include that

  double predicted_ms() const { return timeline.total_ms + drag_ms + logging_ms; }
  bool needs_calls() const { return !timeline.replays.empty() || !plan.recomputable.empty(); }
};

// Decides whether to keep, swap or recompute each buffer. With `limits.may_swap`, throws BudgetError only if
// some op's buffers and other bytes do not fit. The same input gives the same plan.
Forecast make_plan(const Trace& trace, Limits limits, Link link);

// Like make_plan, but only swaps: the trace's calls are ignored.
Forecast plan_swaps(const Trace& trace, Limits limits, Link link);

// Returns `forecast` with each kCopyIn delayed as far as it could be without a stall on a link several times
// slower. Later fetches leave room for memory that the trace does not count.
Forecast postpone_fetches(const Trace& trace, Forecast forecast, Limits limits, Link link);

}  // namespace stepkit::budget
