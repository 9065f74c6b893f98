#include "budget/engine/attempts.h"

#include <numeric>

#include "budget/engine/lingering.h"
#include "budget/planner/dataflow.h"
#include "core/errors.h"

namespace stepkit::budget {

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

Attempts::Attempts(const Trace& trace, const Recording& run, const CallIndex* calls, const KeptState& state,
                   Link link)
    : trace_(trace),
      run_(run),
      calls_(calls),
      state_(state),
      link_(link),
      can_abandon_(lingering_bytes(with_lingering(trace, run, Linger::kAlways)) >
                   lingering_bytes(with_lingering(trace, run, Linger::kUntilBackward))) {}

Attempts::Result Attempts::plan(Limits limits, Bytes margin, bool with_last_resorts) const {
  const Trace trace = limits.budget < kUnlimited ? fitted(trace_, limits.budget, margin) : trace_;
  try {
    return plan_fitted(trace, limits, with_last_resorts, true);
  } catch (const BudgetError& with_packed) {
    // In a deep model the packed masks add up, and checkpointing holds none.
    if (limits.may_swap || trace.calls.empty() || calls_->masks.empty()) throw;
    try {
      return plan_fitted(without_packed_masks(trace, *calls_), limits, with_last_resorts, false);
    } catch (const BudgetError& without) {
      throw without.min_budget < with_packed.min_budget ? without : with_packed;
    }
  }
}

Attempts::Result Attempts::plan_fitted(Trace trace, Limits limits, bool with_last_resorts,
                                       bool packs_masks) const {
  if (!with_last_resorts && !trace.calls.empty()) drop_last_resorts(trace, *calls_);
  const auto planned = [&](Trace given) {
    Forecast forecast = state_.plan(given, limits, link_);
    return Result{std::move(given), std::move(forecast), packs_masks, with_last_resorts && can_abandon_};
  };
  if (!limits.may_swap)
    return planned(
        with_lingering(std::move(trace), run_, with_last_resorts ? Linger::kAlways : Linger::kUntilBackward));

  // A buffer that lingers cannot be swapped after its last use. So where much could linger, both are tried.
  Trace lingering = with_lingering(trace, run_, Linger::kIfMade);
  Result persistent = planned(std::move(trace));
  if (lingering_bytes(lingering) <= limits.budget / 16) return persistent;
  const auto cost = [&](const Forecast& made) {
    return made.predicted_ms() + (made.needs_calls() ? limits.logging_ms : 0);
  };
  try {
    Result other = planned(std::move(lingering));
    return cost(other.forecast) <= cost(persistent.forecast) ? other : persistent;
  } catch (const BudgetError&) {
    return persistent;
  }
}

BudgetError Attempts::with_cause(const BudgetError& error) const {
  const Trace trace = with_lingering(trace_, run_, Linger::kAlways);
  const Dataflow flow(trace, 0);
  std::vector<Bytes> change(trace.ops.size() + 1);  // of the unrepeatable bytes that are alive, at each op
  for (int buffer = run_.inherited; buffer < static_cast<int>(run_.ids.size()); ++buffer) {
    const Dataflow::Node& value = flow.values[buffer];
    if (run_.life_of(buffer).is_state || value.first_op < 0) continue;
    if (value.maker >= 0 && flow.can_replay[value.maker]) continue;
    change[static_cast<size_t>(value.first_op)] += value.size;
    change[static_cast<size_t>(std::max(value.last_op, value.lingers_until)) + 1] -= value.size;
  }
  std::partial_sum(change.begin(), change.end(), change.begin());
  const Bytes most = *std::max_element(change.begin(), change.end());
  if (most <= error.min_budget / 4) return error;
  return {
      concat(error.what(), ". ", size_text(most),
             " of the saved tensors cannot be recomputed: perhaps they come from a backward pass with "
             "create_graph=True, a custom op, compiled code, an RNN, vmap or fake quantisation, or from a "
             "tensor whose address or NumPy view is taken, or that changes before backward"),
      error.min_budget};
}

}  // namespace stepkit::budget
