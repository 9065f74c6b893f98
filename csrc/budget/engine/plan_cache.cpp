#include "budget/engine/plan_cache.h"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <tuple>
#include <utility>

#include "budget/engine/scaling.h"
#include "cpu/parallel.h"

namespace stepkit::budget {
namespace {

constexpr size_t kMostPlans = 32;
// Stands in until a copy has been timed.
constexpr double kUnmeasuredGbPerS = 10;

// With its own run, a plan takes the machine's speed from five.
constexpr size_t kMostEarlierTimes = 4;
// A scaled plan is made while its step waits, and serves only that step.
constexpr double kEffortOfScaledPlans = 0.1;
constexpr int kMostScaledInStep = 3;

// Whether its first `op + 1` ops are those that end with `entry`.
bool begins_with(const CachedPlan& cached, size_t op, const Recording::Entry& entry) {
  const std::vector<Recording::Entry>& entries = cached.recording->entries;
  return op < entries.size() && entries[op].signature == entry.signature && entries[op].has_calls_of(entry);
}

// The same, whatever the sizes.
bool begins_like(const CachedPlan& cached, size_t op, const Recording::Entry& entry) {
  const std::vector<Recording::Entry>& entries = cached.recording->entries;
  return op < entries.size() && entries[op].pattern == entry.pattern && entries[op].has_calls_of(entry);
}

void note_growth(CachedPlan& cached, const Recording& run) {
  cached.growth.resize(run.entries.size());
  for (size_t op = 0; op < cached.growth.size(); ++op)
    cached.growth[op] = std::max(cached.growth[op], run.entries[op].growth());
  cached.growth_ahead.assign(run.entries.size(), 0);
  for (size_t next = run.entries.size(); next-- > 1;) {
    const Bytes own = run.entries[next - 1].kind == OpKind::kUpdate ? 0 : cached.growth[next - 1];
    cached.growth_ahead[next - 1] = std::max(own, cached.growth_ahead[next]);
  }
}

bool fits(const Recording& recording, Bytes budget) {
  return std::all_of(recording.entries.begin(), recording.entries.end(),
                     [budget](auto& entry) { return entry.alive + entry.other_bytes <= budget; });
}

std::shared_ptr<CachedPlan> entry_for(const std::shared_ptr<Recording>& recording, Bytes budget) {
  auto cached = std::make_shared<CachedPlan>(CachedPlan{recording});
  cached->fits = fits(*recording, budget);
  note_growth(*cached, *recording);
  return cached;
}

// Other bytes are an upper bound, which may not fit although the step does. Then the plan evicts all it can.
// Only a storage that the program shrank can leave the buffers themselves too large.
Trace fitted(Trace trace, Bytes& budget, Bytes margin) {
  for (Op& op : trace.ops) {
    Bytes room = budget;
    op.for_each_buffer([&](int buffer) { room -= trace.sizes[static_cast<size_t>(buffer)]; });
    if (room < 0) budget -= room;
    if (op.other_bytes > 0) op.other_bytes = std::clamp<Bytes>(room, 0, op.other_bytes + margin);
    op.other_at_start = std::min(op.other_at_start + margin, op.other_bytes);
  }
  return trace;
}

double work_ms_of(const Trace& trace) {
  double total_ms = 0;
  for (const Op& op : trace.ops) total_ms += op.ms;
  return total_ms;
}

// The share of the ops' time that is left without the drag of the step's own copies.
double undragged_share(const Trace& trace, double drag_ms) {
  const double total_ms = work_ms_of(trace);
  return total_ms > 0 ? std::max(1 - drag_ms / total_ms, 0.5) : 1;
}

double undragged_share(const Measured& run, double drag) {
  return undragged_share(run.trace, drag * std::max(run.timeline.copying_ms() - run.timeline.stall_ms, 0.0));
}

// It leaves out a run that has not been measured, since that could wait for a GPU.
std::vector<double> latest_work_ms(const CachedPlan& cached, double drag) {
  std::vector<double> times = cached.earlier_work_ms;
  for (const std::shared_ptr<Recording>& run : {cached.recording, cached.reference}) {
    if (!run || !run->if_measured()) continue;
    times.push_back(work_ms_of(run->if_measured()->trace) * undragged_share(*run->if_measured(), drag));
    if (times.size() > kMostEarlierTimes) times.erase(times.begin());
  }
  return times;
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
    const Trace fitting = fits_whole ? trace : fitted(trace, limits.budget, drift_of(budget));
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

std::shared_ptr<CachedPlan> PlanCache::match(const std::shared_ptr<CachedPlan>& current,
                                             const Recording& step, const Recording::Entry& next) {
  const size_t op = step.entries.size();
  if (current && current->is_scaled()) return scale(current, step, next);
  if (current && begins_with(*current, op, next)) return current;
  // While this may still be a step that fits, nothing is moved. And since recomputing has to be prepared
  // from the start, one odd step must not displace the usual plan.
  const auto distance = [&](const CachedPlan& cached) {
    return std::tuple(std::abs(cached.recording->baseline - step.baseline) / (drift_of(limits_.budget) + 1),
                      !cached.fits, policy_.may_recompute && cached.runs < 2);
  };
  std::shared_ptr<CachedPlan> best;
  for (const std::shared_ptr<CachedPlan>& cached : plans_) {
    if (begins_with(*cached, op, next) && (!best || distance(*cached) < distance(*best))) best = cached;
  }
  if (best) prepare(*best);
  return best ? best : scale(nullptr, step, next);
}

// The recorded steps that differ from this one, and from each other, only in their sizes.
std::vector<const CachedPlan*> PlanCache::of_same_pattern(size_t op, const Recording::Entry& next,
                                                          const Recording& step) const {
  std::vector<const CachedPlan*> found;
  for (const std::shared_ptr<CachedPlan>& cached : plans_) {
    const Recording& other = *cached->recording;
    if (!begins_like(*cached, op, next) || other.entries[op].saved_so_far == 0 ||
        other.inherited != step.inherited || other.has_calls() != policy_.may_recompute)
      continue;
    const Recording* const first = found.empty() ? &other : found[0]->recording.get();
    if (first->entries.size() == other.entries.size() &&
        begins_like(*cached, other.entries.size() - 1, first->entries.back()))
      found.push_back(cached.get());
  }
  return found;
}

// Keeps a scaled plan for as long as it foresees what is saved, and otherwise makes one.
std::shared_ptr<CachedPlan> PlanCache::scale(const std::shared_ptr<CachedPlan>& current,
                                             const Recording& step, const Recording::Entry& next) {
  const size_t op = step.entries.size();
  const bool is_spent = scaled_in_step_ >= kMostScaledInStep;
  if (current && begins_like(*current, op, next)) {
    const Bytes expected = current->expected_saved[op], excess = next.saved_so_far - expected;
    const Bytes slack = drift_of(limits_.budget) / 4;
    if (is_spent || (excess <= expected / 50 + slack && -excess <= expected / 10 + slack)) return current;
  }
  std::vector<Recording*> known;
  if (!is_spent && next.saved_so_far > 0) {
    for (const CachedPlan* cached : of_same_pattern(op, next, step)) known.push_back(cached->recording.get());
  }
  if (known.empty()) return nullptr;
  ++scaled_in_step_;
  const auto made = std::make_shared<CachedPlan>();
  client_.while_waiting([&] {
    ScaledStep scaled = scale_step(known, op, next.saved_so_far, step.baseline);
    for (const std::shared_ptr<CachedPlan>& cached : plans_) {
      if (cached->recording.get() == scaled.nearest) made->recording = cached->recording;
    }
    made->fits = scaled.peak <= limits_.budget;
    made->growth = std::move(scaled.growth);
    made->expected_saved = std::move(scaled.saved_so_far);
    make_forecast(*made, std::move(scaled.trace), scaled.nearest->measure());
  });
  return made;
}

// Writing calls down takes a little time, so it is done only for a plan that recomputes or that will be made
// from this step. Where steps never repeat, it is tried ever more rarely.
bool PlanCache::wants_calls(const CachedPlan* current, const Recording& step) const {
  constexpr int64_t kPatience = 8;
  constexpr size_t kEnoughToScaleFrom = 3;
  if (!policy_.may_recompute || (new_patterns_ > kPatience && !is_power_of_two(new_patterns_))) return false;
  if (!current || current->calls) return true;
  const size_t op = step.entries.size() - 1;
  if (current->is_scaled())
    return !current->fits || of_same_pattern(op, step.entries[op], step).size() < kEnoughToScaleFrom;
  return current->runs < 2 ||
         std::any_of(
             plans_.begin(), plans_.end(),
             [&](const auto& cached) {
               return !cached->fits && cached->runs >= 2 && begins_with(*cached, op, step.entries[op]) &&
                      starts_near(*cached, step.baseline) &&
                      (cached->calls || !cached->recording->has_calls() || is_power_of_two(cached->runs + 1));
             });
}

std::shared_ptr<CachedPlan> PlanCache::insert(const std::shared_ptr<Recording>& recording) {
  const size_t count = recording->entries.size();
  if (!recording->complete || count == 0) return entry_for(recording, limits_.budget);
  const Recording::Entry& last = recording->entries.back();
  const auto is_like = [&](const auto& cached) {
    return cached->ops() == count && begins_like(*cached, count - 1, last);
  };
  new_patterns_ = std::any_of(plans_.begin(), plans_.end(), is_like) ? 0 : new_patterns_ + 1;
  const auto found =
      std::find_if(plans_.begin(), plans_.end(), [&](const std::shared_ptr<CachedPlan>& cached) {
        return cached->ops() == count && begins_with(*cached, count - 1, last) &&
               cached->recording->inherited == recording->inherited &&
               starts_near(*cached, recording->baseline);
      });
  if (found == plans_.end()) {
    if (plans_.size() == kMostPlans) plans_.pop_back();
    return *plans_.insert(plans_.begin(), entry_for(recording, limits_.budget));
  }
  std::rotate(plans_.begin(), found, found + 1);
  const std::shared_ptr<CachedPlan> repeated = plans_.front();
  const int64_t runs = ++repeated->runs;
  const std::shared_ptr<Recording>& planned = repeated->recording;
  if (planned->has_calls()) recording->earlier = planned;
  if (is_power_of_two(runs) || (recording->calls && !planned->has_calls())) {
    plans_.front() = entry_for(recording, limits_.budget);
    plans_.front()->runs = runs;
    if (runs > 2) plans_.front()->earlier_work_ms = latest_work_ms(*repeated, drag());
    if (!policy_.may_swap && repeated->forecast && !repeated->refusal) plans_.front()->replaced = repeated;
  }
  if (runs > 2) {
    plans_.front()->growth = repeated->growth;
    note_growth(*plans_.front(), *recording);
  }
  return repeated;
}

void PlanCache::set_budget(Bytes budget) {
  if (std::exchange(limits_.budget, budget) == budget) return;
  for (const std::shared_ptr<CachedPlan>& cached : plans_) {
    cached->fits = fits(*cached->recording, budget);
    cached->forecast = nullptr, cached->replaced = nullptr, cached->reference = nullptr;
  }
}

bool PlanCache::starts_near(const CachedPlan& cached, Bytes baseline) const {
  return std::abs(cached.recording->baseline - baseline) <= drift_of(limits_.budget);
}

Bytes PlanCache::growth_at(size_t op, const Recording::Entry& next, Bytes baseline) const {
  Bytes most = 0;
  for (const std::shared_ptr<CachedPlan>& cached : plans_) {
    if (begins_with(*cached, op, next) && starts_near(*cached, baseline))
      most = std::max(most, cached->growth[op]);
  }
  return most;
}

std::optional<Bytes> PlanCache::expected_growth(size_t op, const Recording::Entry& next) const {
  std::optional<Bytes> least;
  for (const std::shared_ptr<CachedPlan>& cached : plans_) {
    if (op >= cached->ops() || cached->recording->entries[op].pattern != next.pattern) continue;
    const auto saved_then = static_cast<double>(cached->recording->entries[op].saved_so_far);
    const double scale =
        saved_then > 0 ? std::max(static_cast<double>(next.saved_so_far) / saved_then, 1.0) : 1;
    const double growth = std::min(scale * static_cast<double>(cached->growth_ahead[op]), double{kUnlimited});
    least = std::min(least.value_or(kUnlimited), static_cast<Bytes>(growth));
  }
  return least;
}

// On the CPU a copy shares the memory's bandwidth with the step. With no core to spare it also delays one
// thread of each kernel, and so all of them.
double PlanCache::drag() const { return !policy_.is_on_cpu ? 0 : cpu::has_idle_core() ? 0.5 : 1; }

// The step's own copies decide, because they ran beside its work. A direction with none keeps its last speed.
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
  client_.while_waiting([&] {
    const Measured& measured = cached.recording->measure();
    make_forecast(cached, measured.trace, measured);
  });
  // The search goes by measured times, so at the very limit it does not always find the same. An older plan
  // that has just run without swapping is better than one that takes more risks.
  const std::shared_ptr<CachedPlan> older = std::move(cached.replaced);
  const auto risk = [](const CachedPlan& plan) {
    return std::tuple(plan.uses_last_resorts, -plan.margin,
                      plan.margin ? 0 : plan.forecast->timeline.peak_bytes);
  };
  if (older && (cached.refusal || (!cached.fits && risk(*older) < risk(cached) &&
                                   cached.recording->measure().timeline.moved_bytes == 0))) {
    const int64_t runs = cached.runs;
    (cached = *older).runs = runs;
  }
}

void PlanCache::make_forecast(CachedPlan& cached, Trace trace, const Measured& measured) {
  const Link link = cached.link = update_link(measured.traffic);
  const double share = undragged_share(measured, link.drag);
  for (Op& op : trace.ops) op.ms *= share;
  scale_to_usual_speed(trace, cached.earlier_work_ms);
  if (cached.fits) trace.calls.clear();
  Limits limits{kUnlimited};
  const Trace whole = std::move(trace);
  const bool has_last_resorts = !whole.calls.empty() && !measured.calls->last_resorts.empty();
  bool packs_masks = true;
  bool& uses_last_resorts = cached.uses_last_resorts = false;
  const auto plan_trace = [&] {
    if (has_last_resorts && !uses_last_resorts) drop_last_resorts(trace, *measured.calls);
    return make_plan(trace, limits, link);
  };
  const auto plan_with = [&](Bytes margin, bool may_swap) {
    // A persistent buffer is counted from the start, so the trace can need more than a step that fits did.
    if (!cached.fits) limits = limits_, limits.may_swap = may_swap;
    if (cached.is_scaled()) limits.effort = kEffortOfScaledPlans;
    cached.margin = cached.fits ? 0 : margin;
    trace = cached.fits ? whole : fitted(whole, limits.budget, plan_margin_of(margin));
    packs_masks = true;
    try {
      return plan_trace();
    } catch (const BudgetError& with_packed) {
      // In a deep model the packed masks add up, and checkpointing holds none.
      if (may_swap || trace.calls.empty() || measured.calls->masks.empty()) throw;
      packs_masks = false;
      trace = without_packed_masks(trace, *measured.calls);
      try {
        return plan_trace();
      } catch (const BudgetError& without) {
        throw without.min_budget < with_packed.min_budget ? without : with_packed;
      }
    }
  };
  // Without swapping, the margin is given up before the budget is refused: checkpointing leaves none either.
  const Bytes margin = policy_.margin(limits_.budget);
  std::optional<Forecast> forecast;
  cached.refusal.reset();
  // Half of the margin is worth another search only if the margin is large.
  const Bytes half = margin > memory::kLargePage ? margin / 2 : 0;
  for (Bytes kept = margin; !forecast;) {
    try {
      forecast = plan_with(kept, policy_.may_swap);
    } catch (const BudgetError& error) {
      if (policy_.may_swap) throw;
      if (kept > 0) {
        kept = kept > half ? half : 0;
      } else if (has_last_resorts && !uses_last_resorts) {
        uses_last_resorts = true, kept = margin;
      } else {
        cached.refusal = error, uses_last_resorts = false;
        forecast = plan_with(margin, true);
      }
    }
  }
  cached.calls.reset();
  if (!forecast->timeline.replays.empty()) {
    cached.calls.emplace(measured.calls, trace, forecast->plan, packs_masks);
  } else if (cached.recording->has_uncounted_growth) {
    forecast = postpone_fetches(trace, std::move(*forecast), limits, link);
  }
  cached.uses.assign(trace.sizes.size(), {-1, -1});
  for (size_t op = 0; op < trace.ops.size(); ++op) {
    trace.ops[op].for_each_buffer([&](int buffer) {
      auto& [first, last] = cached.uses[static_cast<size_t>(buffer)];
      last = static_cast<int>(op);
      if (first < 0) first = last;
    });
  }
  cached.forecast = std::make_shared<Forecast>(std::move(*forecast));
}

}  // namespace stepkit::budget
