// The part of the plan cache that turns a measured step into a plan: the link's speeds, the margins, and what
// is given up before a budget without swapping is refused.
#include <algorithm>
#include <limits>
#include <tuple>

#include "budget/engine/attempts.h"
#include "budget/engine/plan_cache.h"
#include "cpu/parallel.h"

namespace stepkit::budget {
namespace {

// The link's assumed speed until a copy has been timed.
constexpr double kUnmeasuredGbPerS = 10;

// A plan takes the machine's speed from its own run and at most this many earlier ones.
constexpr size_t kMostEarlierTimes = 4;
// The largest share of a run's time that is put down to logging, whose estimate is too high for tiny calls.
constexpr double kMostLoggingShare = 0.25;
// A scaled plan is made while its step waits, and serves only that step.
constexpr double kEffortOfScaledPlans = 0.1;

double work_ms_of(const Trace& trace) {
  double total_ms = 0;
  for (const Op& op : trace.ops) total_ms += op.ms;
  return total_ms;
}

double calls_ms_of(const Trace& trace) {
  double total_ms = 0;
  for (const Call& call : trace.calls) total_ms += call.ms;
  return total_ms;
}

// A call's time comes from its first run, which recording slows, and from assumed costs of a replay. So a run
// that replayed `share` of the calls' time in `replay_ms` corrects them all.
void scale_to_real_replays(Trace& trace, double share, double replay_ms) {
  const double expected_ms = share * calls_ms_of(trace);
  if (!(expected_ms > 0)) return;
  for (Call& call : trace.calls) call.ms *= std::clamp(replay_ms / expected_ms, 0.5, 1.5);
}

// The share of the ops' time that is left without `drag_ms`, the delay caused by the step's own copies.
double undragged_share(const Trace& trace, double drag_ms) {
  const double total_ms = work_ms_of(trace);
  return total_ms > 0 ? std::max(1 - drag_ms / total_ms, 0.5) : 1;
}

// A shared machine's speed wanders, so a run's times are scaled to the median of its own and earlier runs'.
void scale_to_usual_speed(Trace& trace, std::vector<double> work_ms) {
  const double own_ms = work_ms.emplace_back(work_ms_of(trace));
  if (!(own_ms > 0)) return;
  std::sort(work_ms.begin(), work_ms.end());
  const double factor = work_ms[(work_ms.size() - 1) / 2] / own_ms;
  for (Op& op : trace.ops) op.ms *= factor;
  for (Call& call : trace.calls) call.ms *= factor;
}

}  // namespace

std::vector<double> predict_ms(const Trace& measured, const std::vector<Bytes>& budgets, Limits limits,
                               Link link, double own_copy_ms) {
  Trace trace = measured;
  const double share = undragged_share(trace, link.drag * own_copy_ms);
  for (Op& op : trace.ops) op.ms *= share;
  std::vector<double> times;
  for (const Bytes budget : budgets) {
    // The last budget is the peak, at which nothing moves.
    const bool fits_whole = budget == budgets.back();
    limits.budget = fits_whole ? kUnlimited : budget;
    // A plan that may not swap gives up its margin if it has to.
    const Trace fitting =
        fits_whole ? trace : fitted(trace, limits.budget, limits.may_swap ? drift_of(budget) : 0);
    double ms = std::numeric_limits<double>::infinity();
    try {
      ms = make_plan(fitting, limits, link).predicted_ms();
    } catch (const BudgetError&) {
    }
    // A plan for a smaller budget serves a larger one too.
    times.push_back(times.empty() ? ms : std::min(ms, times.back()));
  }
  return times;
}

// A run that has not been measured is left out, since measuring it could wait for a GPU.
std::vector<double> PlanCache::latest_work_ms(const CachedPlan& cached) const {
  std::vector<double> times = cached.earlier_work_ms;
  for (const std::shared_ptr<Recording>& run : {cached.recording, cached.reference}) {
    if (!run || !run->if_measured()) continue;
    times.push_back(work_ms_of(run->if_measured()->trace) * own_work_share(*run->if_measured()));
    if (times.size() > kMostEarlierTimes) times.erase(times.begin());
  }
  return times;
}

// The share of a run's ops' time that is left without the drag of its copies and the logging of its calls.
double PlanCache::own_work_share(const Measured& run) const {
  const double copying_ms = std::max(run.timeline.copying_ms() - run.timeline.stall_ms, 0.0);
  const double share = undragged_share(run.trace, drag() * copying_ms),
               work_ms = share * work_ms_of(run.trace);
  if (!policy_.is_on_cpu || !run.was_logged || !(work_ms > 0)) return share;
  return share * (1 - std::min(run.calls->logging_ms / work_ms, kMostLoggingShare));
}

// On the CPU a copy shares the memory's bandwidth with the step. With no core to spare it also delays one
// thread of each kernel, and so all of them.
double PlanCache::drag() const { return !policy_.is_on_cpu ? 0 : cpu::has_idle_core() ? 0.5 : 1; }

// Speeds come from the step's own copies, which ran beside its work. A direction with none keeps its speed.
Link PlanCache::update_link(const Traffic& traffic) {
  for (const int way : {0, 1}) {
    if (traffic.ms[way] > 0) traffic_.bytes[way] = traffic.bytes[way], traffic_.ms[way] = traffic.ms[way];
  }
  const auto speed = [&](int way) {
    if (assumed_gb_per_s_) return *assumed_gb_per_s_;
    if (!(traffic_.ms[way] > 0)) way = 1 - way;
    return traffic_.ms[way] > 0 ? traffic_.bytes[way] / traffic_.ms[way] / 1e6 : kUnmeasuredGbPerS;
  };
  return {speed(1), speed(0), drag()};
}

void PlanCache::prepare(CachedPlan& cached) {
  if (cached.forecast) return;
  const bool had_refused = has_refused_;
  const KeptState state(*cached.recording, client_);
  client_.while_waiting([&] {
    const Measured& measured = cached.recording->measure();
    Trace trace = measured.trace;
    // The engine makes room for the most that an op has grown by in any run, and would swap to get that.
    for (size_t op = 0; !policy_.may_swap && op < trace.ops.size(); ++op)
      trace.ops[op].other_bytes += cached.growth[op] - cached.recording->entries[op].growth();
    make_forecast(cached, std::move(trace), measured, state);
  });
  // The search uses measured times, so near the least budget its result varies. The older plan is restored if
  // the new one is refused, or if the new one is riskier and the older one has just run without swapping.
  const std::shared_ptr<CachedPlan> older = std::move(cached.replaced);
  const auto risk = [](const CachedPlan& plan) {
    return std::tuple(plan.uses_last_resorts, -plan.margin,
                      plan.margin ? 0 : plan.forecast->timeline.peak_bytes);
  };
  if (older && (cached.refusal || (!cached.fits && risk(*older) < risk(cached) &&
                                   cached.recording->measure().timeline.moved_bytes == 0))) {
    const int64_t runs = cached.runs;
    (cached = *older).runs = runs;
    has_refused_ = had_refused;  // or the next step would log last resorts, and not match the older plan
  }
}

void PlanCache::make_forecast(CachedPlan& cached, Trace trace, const Measured& measured,
                              const KeptState& state) {
  const Link link = cached.link = update_link(measured.traffic);
  const double share = own_work_share(measured);
  for (Op& op : trace.ops) op.ms *= share;
  // A GPU's replays wait for the host in a recorded step, and so say little about a followed one's.
  if (policy_.is_on_cpu)
    scale_to_real_replays(trace, cached.recorded_replayed_share, measured.timeline.recompute_ms);
  // The steps of a scaled plan are all recorded, so they keep their waits for the host.
  if (measured.waits_ms.empty() || cached.is_scaled()) {
    scale_to_usual_speed(trace, cached.earlier_work_ms);
  } else {
    cached.followed.set_pace(trace, measured.waits_ms, cached.runs);
  }
  if (cached.fits) trace.calls.clear();
  const Attempts attempts(trace, *cached.recording, measured.calls.get(), state, link);
  // A persistent buffer is counted from the start, so the trace can need more than a step that fits did.
  Limits limits = cached.fits ? Limits{kUnlimited} : limits_;
  limits.may_swap = cached.fits || policy_.may_swap;
  limits.runs = static_cast<double>(cached.runs);  // the next plan is made after as many runs again
  if (cached.is_scaled()) limits.effort = kEffortOfScaledPlans;
  // A step's second run is logged whatever its plan, and a GPU works on while the host logs.
  if (policy_.is_on_cpu && cached.runs >= 2 && !trace.calls.empty())
    limits.logging_ms = measured.calls->logging_ms;

  // Without swapping, the margin is given up before the budget is refused: checkpointing leaves none either.
  // Last resorts come after that. A scaled plan has no need of them, since its step swaps and is not refused.
  const Bytes margin = cached.fits ? 0 : policy_.margin(limits_.budget, trace.ops.size());
  std::optional<Attempts::Result> result;
  cached.refusal.reset();
  for (cached.margin = margin, cached.uses_last_resorts = false; !result;) {
    try {
      result = attempts.plan(limits, plan_margin_of(cached.margin), cached.uses_last_resorts);
    } catch (const BudgetError& error) {
      if (limits.may_swap) throw;
      if (cached.margin > 0) {
        cached.margin = next_smaller_margin(cached.margin, margin, policy_.is_on_cpu);
      } else if (attempts.has_last_resorts() && !cached.uses_last_resorts && !cached.is_scaled()) {
        cached.margin = margin, cached.uses_last_resorts = true;
      } else {
        cached.refusal = attempts.with_cause(error);
        has_refused_ |= !lacks_calls(cached);
        cached.margin = margin, cached.uses_last_resorts = false, limits.may_swap = true;
      }
    }
  }
  Forecast& forecast = result->forecast;
  cached.calls.reset();
  if (forecast.needs_calls())
    cached.calls.emplace(measured.calls, result->trace, forecast.plan, result->packs_masks).abandons =
        result->abandons;
  cached.needed_calls = cached.calls.has_value();
  cached.replayed_share = cached.calls ? forecast.timeline.recompute_ms / calls_ms_of(trace) : 0;
  if (policy_.is_on_cpu && measured.calls && (cached.calls || cached.runs < 2)) {
    const double most_ms = work_ms_of(trace) * kMostLoggingShare / (1 - kMostLoggingShare);
    forecast.logging_ms = std::min(measured.calls->logging_ms, most_ms);
  }
  cached.uses.assign(trace.sizes.size(), {-1, -1});
  for (size_t op = 0; op < trace.ops.size(); ++op) {
    trace.ops[op].for_each_buffer([&](int buffer) {
      auto& [first, last] = cached.uses[static_cast<size_t>(buffer)];
      last = static_cast<int>(op);
      if (first < 0) first = last;
    });
  }
  cached.forecast = std::make_shared<Forecast>(std::move(forecast));
}

}  // namespace stepkit::budget
