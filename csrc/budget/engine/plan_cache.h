// The kinds of step seen so far, and their plans.
#pragma once

#include <deque>

#include "budget/engine/kept_state.h"
#include "budget/engine/margins.h"
#include "budget/engine/pace.h"

namespace stepkit::budget {

struct Policy {
  bool may_recompute = false;
  bool may_swap = true;  // in a plan
  bool is_on_cpu = false;

  Bytes margin(Bytes budget, size_t ops) const { return margin_of(budget, ops, is_on_cpu, may_swap); }
};

inline bool is_power_of_two(int64_t number) { return (number & (number - 1)) == 0; }

// One kind of step: a recording of it, and the plan made from that.
struct CachedPlan {
  std::shared_ptr<Recording> recording;
  std::shared_ptr<const Forecast> forecast{};  // made when first wanted, as are the next five members
  std::vector<std::pair<int, int>> uses{};     // each buffer's first and last op, or -1
  std::optional<CallPlan> calls{};             // if it recomputes
  std::optional<BudgetError> refusal{};        // if it has to swap, and may not
  Link link{};
  Bytes margin = 0;                        // that the engine leaves free
  std::shared_ptr<CachedPlan> replaced{};  // the fallback if replanning without swapping does worse
  std::shared_ptr<Recording> reference{};  // a run that followed this plan, and kept the budget
  FollowedRuns followed{};                 // on a GPU
  bool fits = false, uses_last_resorts = false;
  bool needed_calls = false;     // the latest forecast for this kind did
  bool forbids_passive = false;  // since a passive run has departed from it
  int64_t runs = 1;
  std::vector<double> earlier_work_ms{};  // the ops' total time in each of the latest few timed runs
  // The share of all calls' time that the latest forecast replays, and the share that the recording did.
  double replayed_share = 0, recorded_replayed_share = 0;
  std::vector<Bytes> growth{};        // the most that each op allocated, in any run after the first
  std::vector<Bytes> growth_ahead{};  // the largest from each op on, without the last op and the updates
  // A *scaled* plan is for sizes that have not been seen, and its recording is of a step with other sizes.
  // Only a scaled plan has this: the bytes that it expects to have been saved by each op.
  std::vector<Bytes> expected_saved{};
  // The bytes that the latest ops saved over those expected, and at least 1. A longer micro-batch raises it.
  double stretch = 1;

  size_t ops() const { return recording->entries.size(); }
  // Warming up slows the first runs, so runs 2, 4, 8 and so on are recorded, and each leads to a new plan.
  bool can_be_repeated() const { return reference && !is_power_of_two(runs + 1); }
  // `stretch` is squared because attention's temporaries are quadratic in the length.
  Bytes growth_of(size_t op) const {
    return static_cast<Bytes>(
        std::min(stretch * stretch * static_cast<double>(growth[op]), double{kUnlimited}));
  }
  bool is_scaled() const { return !expected_saved.empty(); }
};

// The time that a step would take under each of some budgets, which rise from its minimum; infinite for one
// that cannot be kept. The trace's ops were slowed by copies that took `own_copy_ms`.
std::vector<double> predict_ms(const Trace& trace, const std::vector<Bytes>& budgets, Limits limits,
                               Link link, double own_copy_ms);

class PlanCache {
 public:
  PlanCache(Client& client, Limits limits, Policy policy)
      : client_(client), limits_(limits), policy_(policy) {}

  // The plan for `step`, whose next op is `next`. `current` is kept for as long as it matches.
  std::shared_ptr<CachedPlan> match(const std::shared_ptr<CachedPlan>& current, const Recording& step,
                                    const Recording::Entry& next);
  // Whether `step` should log its calls, judging by its ops so far. `current` is its plan, or null.
  bool wants_calls(const CachedPlan* current, const Recording& step) const;
  // Whether the step could still turn out to be of another kind that recurs, or that does not fit.
  bool has_other_kind_beginning_as(const Recording& step, const CachedPlan& current) const;
  // Takes a finished step. Returns the entry that it repeated, or a new one.
  std::shared_ptr<CachedPlan> insert(const std::shared_ptr<Recording>& recording);
  // Makes the forecast, unless there is one.
  void prepare(CachedPlan& cached);
  // Plans for another budget are dropped.
  void set_budget(Bytes budget);
  void clear() { plans_.clear(); }
  // Whether the latest kind of step has a reference to follow.
  bool expects_repeat() const { return !plans_.empty() && plans_.front()->can_be_repeated(); }
  bool may_recompute() const { return policy_.may_recompute; }
  // Whether some kind of step exceeds the budget unless buffers are moved or recomputed.
  bool has_tight_step() const {
    return std::any_of(plans_.begin(), plans_.end(), [](const auto& cached) { return !cached->fits; });
  }
  // Whether some kind of step has had no plan without swapping, in a budget that may not swap.
  bool has_refused() const { return has_refused_; }
  // Whether a refusal stands. A kind that begins like one that fits logs its calls only in its third run, so
  // a plan that lacks them is refused only if the fourth run still has none.
  bool is_final(const CachedPlan& refused) const { return refused.runs >= (lacks_calls(refused) ? 4 : 2); }
  // For tests: takes the place of the measured speeds.
  void assume_link(double gb_per_s) { assumed_gb_per_s_ = gb_per_s; }
  void begin_step() { scaled_in_step_ = 0; }
  // The most that an op has grown by, in any kind of step that began this way.
  Bytes growth_at(size_t op, const Recording::Entry& next, Bytes baseline) const;
  // For a step with no plan: the most that an op from `next` on will grow by, going by steps of the same
  // pattern and by how much more this one has saved. Nothing if there was no such step.
  std::optional<Bytes> expected_growth(size_t op, const Recording::Entry& next) const;

 private:
  void add(std::shared_ptr<CachedPlan> cached);
  bool lacks_calls(const CachedPlan& cached) const {
    return policy_.may_recompute && !cached.recording->has_calls();
  }
  bool starts_near(const CachedPlan& cached, Bytes baseline) const;
  std::vector<const CachedPlan*> of_same_pattern(size_t op, const Recording::Entry& next,
                                                 const Recording& step) const;
  std::shared_ptr<CachedPlan> scale(const std::shared_ptr<CachedPlan>& current, const Recording& step,
                                    const Recording::Entry& next);
  void make_forecast(CachedPlan& cached, Trace trace, const Measured& measured, const KeptState& state);
  std::vector<double> latest_work_ms(const CachedPlan& cached) const;
  double own_work_share(const Measured& run) const;
  double drag() const;
  Link update_link(const Traffic& traffic);

  Client& client_;
  Limits limits_;
  Policy policy_;
  std::vector<std::shared_ptr<CachedPlan>> plans_;  // the latest first
  std::deque<uint64_t> evicted_;                    // the signatures of the kinds that were dropped last
  size_t returned_ops_ = 0;                         // the ops of dropped kinds that have come back
  Traffic traffic_;
  std::optional<double> assumed_gb_per_s_;
  bool has_refused_ = false;
  int scaled_in_step_ = 0;
  int64_t new_patterns_ = 0;  // steps in a row that were like no earlier one
};

}  // namespace stepkit::budget
