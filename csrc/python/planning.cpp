// Traces, the planner and the simulator. stepkit.swap has checked the types, and presents the results.
#include "python/planning.h"

#include <pybind11/stl.h>

#include "budget/engine/plan_cache.h"
#include "budget/simulator.h"
#include "core/errors.h"
#include "python/gil.h"

namespace stepkit::python {
namespace {

using namespace budget;

using OpFields = std::tuple<double, std::vector<int>, std::vector<int>, Bytes>;

using CallFields = std::tuple<double, std::vector<int>, std::vector<int>, int, Bytes>;

// The fields are the speeds out and in, in GB/s, and Link::drag.
Link link_of(const std::array<double, 3>& fields) { return {fields[0], fields[1], fields[2]}; }

Trace make_trace(std::vector<Bytes> sizes, std::vector<OpFields> ops, std::vector<int> persistent,
                 std::vector<CallFields> calls, std::vector<int> overwritten,
                 const std::vector<Bytes>& other_at_start) {
  Trace trace{std::move(sizes), {}, std::move(persistent), {}, std::move(overwritten)};
  if (!other_at_start.empty() && other_at_start.size() != ops.size()) {
    throw ValueError(concat("other_at_start has ", other_at_start.size(),
                            " items; expected one for each of the ", ops.size(), " ops"));
  }
  for (auto& [ms, reads, writes, other] : ops) {
    const Bytes at_start = other_at_start.empty() ? other : other_at_start[trace.ops.size()];
    trace.ops.push_back({ms, std::move(reads), std::move(writes), other, at_start});
  }
  for (auto& [ms, reads, writes, op, other] : calls)
    trace.calls.push_back({ms, std::move(reads), std::move(writes), op, other});
  check(trace);
  return trace;
}

// A tuple of these members for each item.
template <class Item, class... Members>
py::list rows(const std::vector<Item>& items, Members... members) {
  py::list list;
  for (const Item& item : items) list.append(py::make_tuple(item.*members...));
  return list;
}

py::dict plan_fields(const Forecast& forecast) {
  const Timeline& timeline = forecast.timeline;
  py::list actions;
  for (const Action& a : forecast.plan.actions)
    actions.append(py::make_tuple(int{a.kind}, a.buffer, a.before_op));
  return py::dict("actions"_a = actions, "resident_at_start"_a = forecast.plan.resident_at_start,
                  "peak_bytes"_a = timeline.peak_bytes, "moved_bytes"_a = timeline.moved_bytes,
                  "predicted_ms"_a = forecast.predicted_ms(), "lower_bound_ms"_a = forecast.lower_bound_ms,
                  "recomputed_bytes"_a = timeline.recomputed_bytes, "recompute_ms"_a = timeline.recompute_ms);
}

py::dict plan(const Trace& trace, Bytes budget, Bytes prefetch, double out, double in, bool as_report,
              bool may_swap) {
  std::optional<GilReleased> released(std::in_place);
  const Forecast made = make_plan(trace, {budget, prefetch, may_swap}, {out, in});
  released.reset();
  return as_report ? report_fields(made.timeline, made, {out, in}) : plan_fields(made);
}

std::vector<double> predict(const Trace& trace, const std::vector<Bytes>& budgets, Bytes prefetch,
                            bool may_swap, const std::array<double, 3>& link, double own_copy_ms) {
  const GilReleased released;
  return predict_ms(trace, budgets, {kUnlimited, prefetch, may_swap}, link_of(link), own_copy_ms);
}

// For tests. Returns the milliseconds that the plan takes.
double replay(const Trace& trace, const std::vector<std::tuple<int, int, int>>& actions,
              std::vector<int> resident, Bytes budget, Bytes prefetch, double out, double in) {
  Plan given{{}, std::move(resident)};
  for (const auto& [kind, buffer, op] : actions) given.actions.push_back({Action::Kind(kind), buffer, op});
  return simulate(trace, given, {budget, prefetch}, {out, in}).total_ms;
}

}  // namespace

py::dict report_fields(const Timeline& t, const Forecast& forecast, Link link) {
  using Work = Timeline::Work;
  using Copy = Timeline::Transfer;
  const auto work = [](const std::vector<Work>& all) {
    return rows(all, &Work::start_ms, &Work::end_ms, &Work::bytes, &Work::unswapped_bytes, &Work::by_kind);
  };
  return py::dict("ops"_a = work(t.ops), "replays"_a = work(t.replays),
                  "copies"_a = rows(t.copies, &Copy::start_ms, &Copy::end_ms, &Copy::bytes, &Copy::outward),
                  "plan"_a = plan_fields(forecast), "link"_a = std::pair(link.out_gb_per_s, link.in_gb_per_s),
                  "drag"_a = link.drag, "peak_bytes"_a = t.peak_bytes, "peak_is_exact"_a = t.peak_is_exact,
                  "unswapped_peak_bytes"_a = t.unswapped_peak_bytes, "min_budget"_a = t.min_budget,
                  "moved_bytes"_a = t.moved_bytes, "step_ms"_a = t.total_ms, "stall_ms"_a = t.stall_ms,
                  "recomputed_bytes"_a = t.recomputed_bytes, "recompute_ms"_a = t.recompute_ms);
}

py::tuple trace_fields(const Trace& trace) {
  const py::list ops = rows(trace.ops, &Op::ms, &Op::reads, &Op::writes, &Op::other_bytes);
  const py::list calls = rows(trace.calls, &budget::Call::ms, &budget::Call::reads, &budget::Call::writes,
                              &budget::Call::op, &budget::Call::other_bytes);
  py::list other_at_start;
  for (size_t op = 0; op < trace.ops.size() && !trace.calls.empty(); ++op)
    other_at_start.append(trace.ops[op].other_at_start);
  return py::make_tuple(trace.sizes, ops, trace.persistent, calls, trace.overwritten, other_at_start);
}

void bind_planning(py::module_& module) {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const BudgetError& error) {
      const py::object type = py::module_::import("stepkit.swap").attr("BudgetError");
      PyErr_SetObject(type.ptr(), type(error.what(), error.min_budget).ptr());
    }
  });
  py::class_<Trace>(module, "Trace", py::module_local())
      .def(py::init(&make_trace), "sizes"_a, "ops"_a, "persistent"_a, "calls"_a = py::tuple(),
           "overwritten"_a = py::tuple(), "other_at_start"_a = py::tuple());
  module.def("plan", plan, "trace"_a, "budget"_a, "prefetch"_a, "out"_a, "in_"_a, "as_report"_a,
             "may_swap"_a);
  module.def("predict_ms", predict, "trace"_a, "budgets"_a, "prefetch"_a, "may_swap"_a, "link"_a,
             "own_copy_ms"_a);
  module.def("simulate", replay, "trace"_a, "actions"_a, "resident"_a, "budget"_a, "prefetch"_a, "out"_a,
             "in_"_a);
  module.def("size_text", size_text, "bytes"_a);
}

}  // namespace stepkit::python
