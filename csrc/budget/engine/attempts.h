// One try at planning a measured step. The plan cache tries again with a smaller margin, and then with last
// resorts, before it refuses a budget that may not swap.
#pragma once

#include "budget/engine/kept_state.h"

namespace stepkit::budget {

// Adds `margin` to each op's other bytes, but caps them so that the op fits. They are an upper bound, which
// may not fit although the step does; the plan then evicts all it can. `budget` is raised if an op's buffers
// alone exceed it, which happens only if the program shrank a storage.
Trace fitted(Trace trace, Bytes& budget, Bytes margin);

class Attempts {
 public:
  struct Result {
    Trace trace;  // as it was planned
    Forecast forecast;
    bool packs_masks, abandons;
  };

  // `trace` is `run`'s, with its times corrected or its sizes scaled. `calls` may be null if it has none.
  Attempts(const Trace& trace, const Recording& run, const CallIndex* calls, const KeptState& state,
           Link link);

  bool has_last_resorts() const {
    return can_abandon_ || (!trace_.calls.empty() && !calls_->last_resorts.empty());
  }
  // Throws a BudgetError if there is no plan.
  Result plan(Limits limits, Bytes margin, bool with_last_resorts) const;
  // Names the saved tensors that cannot be recomputed, if they are much of the reason for a refusal.
  BudgetError with_cause(const BudgetError& error) const;

 private:
  Result plan_fitted(Trace trace, Limits limits, bool with_last_resorts, bool packs_masks) const;

  const Trace& trace_;
  const Recording& run_;
  const CallIndex* const calls_;
  const KeptState& state_;
  const Link link_;
  const bool can_abandon_;
};

}  // namespace stepkit::budget
