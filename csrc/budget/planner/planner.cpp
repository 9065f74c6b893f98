// Chooses what to recompute. Minimum cuts propose choices (cuts.h). A local search improves them, using a
// quick estimate of the time for replays and swaps. The best few get their swaps planned, and are simulated.
#include "budget/planner/planner.h"

#include <cmath>
#include <optional>
#include <set>
#include <utility>

#include "budget/planner/cuts.h"
#include "budget/planner/neighbours.h"
#include "budget/simulator.h"
#include "core/errors.h"

namespace stepkit::budget {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();
// The least cost of a millisecond of copying, so that of nearly equal plans the one that copies least wins.
constexpr double kLeastDrag = 0.01;
// The effort of each part of the search, in calls and ops visited. A trace of up to kTiny calls and ops also
// gets `polish`, which plans the swaps of the choices that it tries instead of estimating them.
constexpr int kCutWork = 120'000, kMixWork = 1'500'000, kTiny = 64;
// A visit takes about 10 ns. So within these limits one annealing takes a hundredth of the time of the steps
// that the plan will serve, which is about what it saves them.
constexpr double kAnnealingWorkPerMs = 1000, kLeastAnnealingWork = 1e6, kMostAnnealingWork = 2e7;
constexpr int kAttemptsPerBuffer = 100, kMostWindows = 24;
// The least cost of a choice that cannot fit.
constexpr double kUnfit = 1e120;
// At this multiple of the highest price that `search` otherwise tries, a block holds as little as it can.
constexpr double kCheckpointPrice = 1e6;

double drag_ms(const Timeline& timeline, Link link) {
  return std::max(link.drag * timeline.copying_ms() - timeline.stall_ms, 0.0);
}

// The estimate of stalls is rough, so a best choice is kept for each of these factors on the time of a copy.
// The last, kNever, stands for no swapping at all.
constexpr double kSlowdowns[] = {1, 2, 0.5, kNever};
constexpr size_t kEstimates = std::size(kSlowdowns);

struct Candidate {
  Recomputed choice;
  double cost = kNever;
};

struct Estimate {
  double ms = kNever;    // that the choice adds to the step
  Bytes excess = 0;      // over the budget, whatever is swapped
  double cost = kNever;  // `ms` if it fits, and otherwise kUnfit or more, rising with `excess`
};

class RecomputeSearch {
 public:
  RecomputeSearch(const Trace& trace, Limits limits, Link link)
      : flow_(trace, limits.budget), limits_(limits), link_(link), size_(flow_.calls() + flow_.ops() + 1) {}

  Forecast run() {
    estimate(flow_.nothing());
    if (flow_.can_discard) search();
    if (is_stuck() && least_peak_ - limits_.budget <= limits_.budget / 16) search_with_equal_times();
    if (limits_.may_swap) {
      plan(flow_.nothing());
      for (const Candidate& candidate : best_) plan(candidate.choice);
      if (!planned_) throw *refusal_;
      // Stalls suggest that the estimate was wrong, so search again with the other kSlowdowns.
      while (++goal_ + 1 < kEstimates && stalls_much() && flow_.can_discard && limits_.effort >= 1) {
        search();
        for (const Candidate& candidate : best_) plan(candidate.choice);
      }
      if (size_ <= kTiny * limits_.effort) polish();
    } else if (least_peak_ <= limits_.budget) {
      plan(goal().choice);
    } else {
      throw BudgetError(concat("without swapping, the least that was found for this step is ",
                               size_text(least_peak_), " (budget: ", size_text(limits_.budget),
                               "). Allow swapping, or raise the budget to ", least_peak_, " bytes"),
                        least_peak_);
    }
    return std::move(*planned_);
  }

 private:
  int attempts_for(double work) const { return static_cast<int>(limits_.effort * work / size_); }
  const Candidate& goal() const { return best_[goal_]; }
  bool is_stuck() const {
    return !limits_.may_swap && least_peak_ > limits_.budget && limits_.effort >= 1 && flow_.can_discard;
  }
  bool stalls_much() const {
    const Timeline& timeline = planned_->timeline;
    return timeline.stall_ms - link_.drag * timeline.copying_ms() > 0.02 * timeline.total_ms;
  }

  // Estimates the stalls of the current expansion. An op's or replay's bytes over the budget must be copied
  // out before it, and back in after it. At any other op or replay only the idle bytes can be off the device,
  // so the link must move the remainder in the time between the two.
  double stall_ms(double out_ms_per_byte, double in_ms_per_byte) const {
    double now = 0, work_ms = 0;
    double out_start = 0;  // copies out have got as far as if they had run without a pause since this time
    double in_end = 0;     // the earliest time by which everything that had to leave could be back
    for (const Expansion::Step& step : expansion_.steps()) {
      const bool is_over = step.level > limits_.budget;
      // One typical buffer more must leave, since a buffer occupies its memory for the whole of its copy.
      const double away = static_cast<double>(step.level - limits_.budget) + expansion_.idle_buffer_bytes();
      const auto idle = static_cast<double>(step.idle);
      now = std::max(now, in_end - idle * in_ms_per_byte);
      out_start = std::max(out_start, now - idle * out_ms_per_byte);
      if (is_over) now = std::max(now, out_start + away * out_ms_per_byte);
      now += step.ms, work_ms += step.ms;
      if (is_over) in_end = std::max(in_end, now + away * in_ms_per_byte);
    }
    return std::max(now, in_end) - work_ms;
  }

  // Also updates `best_`.
  Estimate estimate(const Recomputed& choice) {
    if (!expansion_.expand(choice)) return {};
    if (limits_.may_swap) expansion_.count_idle();
    const double out_ms = link_.out_ms(1), in_ms = link_.in_ms(1);
    double sum = 0;
    Bytes peak = 0, unswappable = 0;
    for (const Expansion::Step& step : expansion_.steps()) {
      peak = std::max(peak, step.level);
      unswappable = std::max(unswappable, step.unswappable);
      sum += static_cast<double>(std::max<Bytes>(step.level - limits_.budget, 0));
    }
    least_peak_ = std::min(least_peak_, peak);
    const Bytes over = std::max<Bytes>(peak - limits_.budget, 0);
    const double copying_ms = static_cast<double>(over) * (out_ms + in_ms);
    Estimate for_goal;
    for (size_t i = limits_.may_swap ? 0 : kEstimates - 1; i < kEstimates; ++i) {
      const double slowdown = kSlowdowns[i];
      const bool swaps = slowdown < kNever;
      Estimate each{expansion_.replay_ms(), swaps ? std::max<Bytes>(unswappable - limits_.budget, 0) : over};
      if (swaps) {
        each.ms += std::max(stall_ms(slowdown * out_ms, slowdown * in_ms),
                            slowdown * std::max(link_.drag, kLeastDrag) * copying_ms);
      }
      const double bytes = static_cast<double>(each.excess) + (swaps ? 0 : sum / size_);
      each.cost = each.excess ? kUnfit * (1 + bytes / static_cast<double>(limits_.budget + 1)) : each.ms;
      if (each.cost < best_[i].cost) best_[i] = {choice, each.cost};
      if (i == goal_) for_goal = each;
    }
    return for_goal;
  }

  void search() {
    // The lowest and highest prices of a held byte at which some call becomes worth replaying.
    double lowest = kNever, highest = 0;
    for (const Call& call : flow_.trace.calls) {
      Bytes bytes = 0;
      for (const int output : call.writes) bytes += flow_.values[output].size;
      if (bytes == 0 || call.ms <= 0) continue;
      lowest = std::min(lowest, call.ms / static_cast<double>(bytes));
      highest = std::max(highest, call.ms / static_cast<double>(bytes));
    }
    if (highest == 0) lowest = highest = 1;
    highest = 4 * std::min(highest, 4096 * lowest);
    const bool is_large = attempts_for(kCutWork) < 16;
    const int prices = is_large ? 6 : 12;
    const double most_parts = std::min(8 * std::sqrt(flow_.calls()), 1.0 * flow_.calls());
    const int tries = std::clamp(attempts_for(kCutWork) / prices, 2, 8);
    std::vector<Table<int>> divisions = blocks_of(flow_);
    for (const Table<int>& blocks : divisions)
      estimate(cheapest_at(flow_, blocks, kCheckpointPrice * highest));
    if (const auto finest = static_cast<size_t>(tries); divisions.size() > finest)
      divisions.erase(divisions.begin(), divisions.end() - tries);
    divisions.push_back(segments_of(flow_, 1));
    for (int i = 1; i <= tries; ++i)
      divisions.push_back(segments_of(flow_, std::pow(most_parts, (i + 1.0) / (tries + 2))));

    std::set<Table<int>> tried;
    windows_ = segments_of(flow_, kMostWindows / 2.0);
    for (const Table<int>& segments : divisions) {
      if (!tried.insert(segments).second) continue;
      std::vector<Candidate> ladder{{flow_.nothing()}};
      for (int i = 1; i <= prices; ++i) {
        Recomputed choice =
            cheapest_at(flow_, segments, lowest * std::pow(highest / lowest, 1.0 * i / prices));
        if (choice != ladder.back().choice) ladder.push_back({std::move(choice)});
      }
      mix(ladder, segments.count() > 2 ? segments : windows_, attempts_for(kMixWork) / (tries + 1));
    }
    anneal();
  }

  // Noise in the measured times can lead a search away from the only choices that fit. With equal times for
  // all calls, the search takes the same path in every run. `anneal` then refines it with the true times.
  void search_with_equal_times() {
    Trace untimed = flow_.trace;
    for (Call& call : untimed.calls) call.ms = 1;
    RecomputeSearch other(untimed, limits_, link_);
    other.estimate(other.flow_.nothing());
    other.search();
    estimate(other.goal().choice);
    anneal();
  }

  // `ladder` has the cuts' choices, its *rungs*, by rising price. One price treats equal layers alike, yet
  // discarding a late layer gains least, since backward needs it first. So, starting from the best rung, each
  // *window* of consecutive segments may take its part of the choice from a different rung.
  void mix(std::vector<Candidate>& ladder, const Table<int>& segments, int attempts) {
    for (Candidate& rung : ladder) rung.cost = estimate(rung.choice).cost;
    const auto start = std::min_element(
        ladder.begin(), ladder.end(), [](const Candidate& a, const Candidate& b) { return a.cost < b.cost; });
    const int width = 1 + (segments.count() - 2) / std::min(kMostWindows, std::max(attempts / 3, 1));
    const int windows = (segments.count() - 2) / width + 1;
    Candidate current = *start;
    Table<ptrdiff_t> rungs(static_cast<size_t>(windows), start - ladder.begin());
    const auto copy_window = [&](int window, const Recomputed& from, Recomputed& to) {
      bool differs = false;
      const int end = segments[std::min((window + 1) * width, segments.count() - 1)];
      for (int c = segments[window * width]; c < end; ++c) {
        for (const int v : flow_.call(c).writes) differs |= std::exchange(to[v], from[v]) != from[v];
      }
      return differs;
    };
    // Moves a window by `distance` rungs if that lowers the cost. Only rungs that change the window count.
    const auto move = [&](int window, int direction, int distance) {
      Recomputed choice = current.choice;
      ptrdiff_t rung = rungs[window];
      for (; distance > 0;
           distance -= copy_window(window, ladder[static_cast<size_t>(rung)].choice, choice)) {
        rung += direction;
        if (rung < 0 || rung == static_cast<ptrdiff_t>(ladder.size())) return false;
      }
      if (--attempts < 0) return false;
      const double cost = estimate(choice).cost;
      if (!(cost < current.cost)) return false;
      current = {std::move(choice), cost};
      rungs[window] = rung;
      return true;
    };
    for (int distance = 1; distance <= 3;) {
      bool improved = false;
      for (int window = windows - 1; window >= 0; --window) improved |= move(window, -1, distance);
      if (!improved) {
        for (int window = 0; window < windows; ++window) improved |= move(window, 1, distance);
      }
      distance = improved ? 1 : distance + 1;
    }
  }

  // Simulated annealing from the best choice so far. Where memory is tight, every path to a better choice
  // leads through some that do not fit. So bytes over the budget only have a price, which rises as it cools.
  void anneal() {
    Neighbours neighbours(flow_);
    Estimate current = estimate(goal().choice);
    neighbours.move_to(goal().choice, expansion_);
    const Bytes to_free = flow_.peak - limits_.budget;
    const double start_ms = current.ms,
                 mean_price = start_ms / static_cast<double>(std::max<Bytes>(to_free, 1));
    const double work = std::clamp(kAnnealingWorkPerMs * flow_.total_ms * limits_.runs, kLeastAnnealingWork,
                                   kMostAnnealingWork);
    const int attempts = std::min(attempts_for(work), kAttemptsPerBuffer * neighbours.open().count());
    for (int attempt = 0; attempt < attempts && goal().cost > 0; ++attempt) {
      const double done = 1.0 * attempt / attempts;
      const double temperature = 0.004 * start_ms * std::pow(0.02, done), price = 3 * mean_price * (1 + done);
      Recomputed choice = neighbours.propose();
      const Estimate next = estimate(choice);
      const double rise = next.ms - current.ms + price * static_cast<double>(next.excess - current.excess);
      if (goal().cost < kUnfit ? rise <= temperature * neighbours.exponential() : next.cost <= current.cost)
        current = next, neighbours.move_to(std::move(choice), expansion_);
    }
  }

  void polish() {
    const std::vector<int> open = Neighbours(flow_).open();
    for (Recomputed start; start != planned_choice_;) {
      start = planned_choice_;
      for (size_t i = 0; i < open.size(); ++i) {
        for (size_t j = i; j < std::min(open.size(), i + 4); ++j) {
          Recomputed choice = planned_choice_;
          choice[open[i]] ^= 1;
          if (j > i) choice[open[j]] ^= 1;
          plan(choice);
        }
      }
    }
  }

  void plan(const Recomputed& choice) {
    if (!planned_choices_.insert(choice).second || !expansion_.expand(choice)) return;
    const double logging_ms = expansion_.needs_calls() ? limits_.logging_ms : 0;
    if (planned_ && flow_.total_ms + expansion_.replay_ms() + logging_ms >= planned_cost_) return;
    try {
      Forecast made{expansion_.plan(limits_, link_), {}, flow_.total_ms};
      made.timeline = simulate(flow_.trace, made.plan, limits_, link_);
      made.lower_bound_ms = std::min(made.lower_bound_ms, made.timeline.total_ms);
      made.drag_ms = drag_ms(made.timeline, link_);
      const double cost = made.predicted_ms() + logging_ms + kLeastDrag * made.timeline.copying_ms();
      if (planned_ && cost >= planned_cost_) return;
      planned_ = std::move(made), planned_cost_ = cost, planned_choice_ = choice;
    } catch (const BudgetError& error) {
      // Another choice may fit if this one fails only by its replays, or by holding what lingers.
      if (!planned_ && (!limits_.may_swap || flow_.trace.lingering.empty())) throw;
      refusal_ = error;
    }
  }

  const Dataflow flow_;
  Expansion expansion_{flow_};
  Limits limits_;
  Link link_;
  int size_;
  Table<int> windows_;
  Candidate best_[kEstimates];
  size_t goal_ = limits_.may_swap ? 0 : kEstimates - 1;  // the index in best_ that the search minimises
  Bytes least_peak_ = kUnlimited;
  std::set<Recomputed> planned_choices_;
  std::optional<Forecast> planned_;
  std::optional<BudgetError> refusal_;
  Recomputed planned_choice_;
  double planned_cost_ = kNever;
};

}  // namespace

Forecast make_plan(const Trace& trace, Limits limits, Link link) {
  if (!trace.calls.empty() || !limits.may_swap) return RecomputeSearch(trace, limits, link).run();
  Forecast made = plan_swaps(trace, limits, link);
  made.drag_ms = drag_ms(made.timeline, link);
  return made;
}

}  // namespace stepkit::budget
