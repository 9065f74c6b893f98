// Plans swapping alone. It tries a few greedy policies, and then random changes to the best, until the plan
// is close to the lower bound or a fixed amount of work is spent.
#include "budget/planner/planner.h"

#include <limits>
#include <random>
#include <utility>

#include "budget/planner/schedule.h"
#include "budget/simulator.h"

namespace stepkit::budget {
namespace {

// The cost of a millisecond of copying, so that of nearly equal plans the one that copies least wins.
constexpr double kPriceOfCopying = 1e-3;
// The search's effort, in gaps and ops visited, and its most attempts on a small trace.
constexpr int kSearchWork = 200'000;
constexpr int kMostAttempts = 400;
// A plan is good enough within these shares of the least time, and of the least copying.
constexpr double kTimeTolerance = 0.003, kCopyingTolerance = 0.05;
constexpr Pace kPaces[] = {{false, false}, {true, false}, {false, true}, {true, true}};

class Search {
 public:
  Search(const Problem& problem, double bound_ms) : problem_(problem) {
    least_.ms = bound_ms;
    for (int k = 0; k < problem.wrap; ++k) {
      const Bytes excess = problem.excess[k], changed = std::max<Bytes>(excess - problem.idle_constant[k], 0);
      least_.copying_ms =
          std::max(least_.copying_ms, problem.link.out_ms(changed) + problem.link.in_ms(excess));
    }
  }

  Plan run(double effort) {
    try_policy(rank_victims(problem_, Victims::kNeededLast));
    try_policy(rank_victims(problem_, Victims::kIdleFirst));
    if (std::any_of(problem_.gaps.begin(), problem_.gaps.end(), [](const Gap& gap) { return gap.constant; }))
      try_policy(rank_victims(problem_, Victims::kConstantFirst));
    const int attempts = kSearchWork / (problem_.gaps.count() + problem_.wrap);
    for (int i = 0; i < effort * std::min(attempts, kMostAttempts) && !is_good_enough(); ++i) try_change();
    return std::move(best_.plan);
  }

 private:
  // Copies that share the ops' cores delay the ops (Link::drag), even if the schedule has no stall.
  double time_of(const Schedule& schedule) const {
    return std::max(schedule.ms, problem_.start_ms[problem_.wrap] + problem_.link.drag * schedule.copying_ms);
  }
  double cost(const Schedule& schedule) const {
    return time_of(schedule) + kPriceOfCopying * schedule.copying_ms;
  }

  bool is_good_enough() const {
    return time_of(best_) <= (1 + kTimeTolerance) * time_of(least_) &&
           best_.copying_ms <= (1 + kCopyingTolerance) * least_.copying_ms;
  }

  void consider(const Selection& selection, Pace pace, const Table<double>& ranks) {
    Schedule candidate = schedule(problem_, selection, pace);
    if (!(cost(candidate) < cost(best_))) return;
    best_ = std::move(candidate);
    best_choice_ = selection.choice();
    best_pace_ = pace;
    if (&ranks != &best_ranks_) best_ranks_ = ranks;
  }

  void complete(Selection& selection, const Table<double>& ranks) const {
    std::vector<int> added = selection.cover(ranks);
    std::reverse(added.begin(), added.end());
    std::stable_sort(added.begin(), added.end(),
                     [&](int a, int b) { return problem_.gaps[a].size > problem_.gaps[b].size; });
    selection.prune(added);
  }

  // Margins leave room for copies to overlap with ops, at the price of moving more.
  void try_policy(const Table<double>& ranks) {
    Choice previous;
    for (const double margin : {0.0, 1e-6, 0.25, 1.0, 3.0}) {
      if (is_good_enough()) return;
      Selection padded(problem_, Choice(problem_.gaps.size()), margin);
      complete(padded, ranks);
      Selection selection(problem_, padded.choice());
      complete(selection, ranks);
      if (std::exchange(previous, selection.choice()) == selection.choice()) continue;
      for (const Pace pace : kPaces) consider(selection, pace, ranks);
      selection.trim_at_wrap();
      if (selection.choice() == previous) continue;
      for (const Pace pace : kPaces) consider(selection, pace, ranks);
    }
  }

  int below(int count) { return static_cast<int>(random_() % static_cast<unsigned>(count)); }

  // Half of the picks look for a chosen gap, since those may be rare.
  int pick_gap() {
    const int count = best_choice_.count();
    int gap = below(count);
    for (int tries = below(2) * 8; tries > 0 && !best_choice_[gap]; --tries) gap = below(count);
    return gap;
  }

  void try_change() {
    Selection selection(problem_, best_choice_);
    Table<double> ranks = best_ranks_;
    std::vector<int> others;
    for (int g = 0; g < best_choice_.count(); ++g) {
      if (best_choice_[g]) others.push_back(g);
    }
    for (int changes = 1 + below(3); changes > 0; --changes) {
      const int gap = pick_gap(), twin = problem_.gaps[gap].twin;
      const bool chosen = !selection.choice()[gap];
      for (const int g : {gap, twin >= 0 && below(2) ? twin : gap}) {
        selection.set(g, chosen);
        if (!chosen) ranks[g] = std::numeric_limits<double>::lowest();
      }
    }
    complete(selection, ranks);
    if (below(2)) {
      for (int i = static_cast<int>(others.size()); i > 1; --i) {
        std::iter_swap(others.begin() + i - 1, others.begin() + below(i));
      }
      selection.prune(others);
    }
    consider(selection, below(2) ? best_pace_ : kPaces[below(4)], best_ranks_);
  }

  const Problem& problem_;
  std::mt19937 random_;
  Schedule least_;  // bounds that no schedule beats
  Schedule best_;
  Choice best_choice_;
  Pace best_pace_;
  Table<double> best_ranks_;
};

}  // namespace

Forecast plan_swaps(const Trace& trace, Limits limits, Link link) {
  const Problem problem(trace, limits, link);
  const double bound = lower_bound_ms(problem);
  Plan plan = problem.fits ? Plan{{}, problem.persistent} : Search(problem, bound).run(limits.effort);
  Timeline timeline = simulate(trace, plan, limits, link);
  // The bound and the simulator sum the same terms in different orders.
  const bool by_rounding = bound > timeline.total_ms && bound < timeline.total_ms * (1 + 1e-9);
  const double reported = by_rounding ? timeline.total_ms : bound;
  return {std::move(plan), std::move(timeline), reported};
}

}  // namespace stepkit::budget
