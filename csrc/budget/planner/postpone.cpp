#include "budget/planner/planner.h"

#include <algorithm>

#include "budget/planner/problem.h"
#include "budget/simulator.h"

namespace stepkit::budget {

Forecast postpone_fetches(const Trace& trace, Forecast forecast, Limits limits, Link link) {
  constexpr double kSlowdown = 4;
  Table<double> start_ms{0.0};
  for (const Op& op : trace.ops) start_ms.push_back(start_ms.back() + op.ms);

  // Walk backwards, so that the buffer's next use and the start of the next copy in are known at each copy.
  std::vector<Action>& actions = forecast.plan.actions;
  int position = start_ms.count() - 1;
  Table<int> next_use(trace.sizes.size(), position);
  double latest_ms = start_ms.back();
  for (auto action = actions.rbegin(); action != actions.rend(); ++action) {
    while (position > action->before_op) {
      const Op& op = trace.ops[static_cast<size_t>(--position)];
      op.for_each_buffer([&](int buffer) { next_use[buffer] = position; });
    }
    if (action->kind != Action::kCopyIn) continue;
    const int use = next_use[action->buffer];
    const Bytes size = trace.sizes[static_cast<size_t>(action->buffer)];
    latest_ms = std::min(latest_ms, start_ms[use]) - kSlowdown * link.in_ms(size);
    const auto too_late = std::upper_bound(start_ms.begin(), start_ms.begin() + use, latest_ms);
    action->before_op = std::max(action->before_op, static_cast<int>(too_late - start_ms.begin()) - 1);
  }
  std::stable_sort(actions.begin(), actions.end(),
                   [](const Action& a, const Action& b) { return a.before_op < b.before_op; });
  forecast.timeline = simulate(trace, forecast.plan, limits, link);
  return forecast;
}

}  // namespace stepkit::budget
