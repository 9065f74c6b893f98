#pragma once

#include "budget/planner/planner.h"
#include "python/bindings.h"

namespace stepkit::python {

// The arguments of stepkit.swap._report.make_report that a step's timeline and its plan give.
py::dict report_fields(const budget::Timeline& timeline, const budget::Forecast& forecast, budget::Link link);
// The arguments of stepkit.swap.Trace.
py::tuple trace_fields(const budget::Trace& trace);

}  // namespace stepkit::python
