#include "budget/planner/selection.h"

#include <numeric>
#include <queue>

namespace stepkit::budget {

Table<double> rank_victims(const Problem& problem, Victims order) {
  Table<double> ranks;
  const double horizon = 2.0 * (problem.wrap + 1);
  for (const Gap& gap : problem.gaps) {
    const double next = problem.next_use(gap);
    const double previous = gap.is_head() ? problem.gaps[gap.twin].after - problem.wrap - 1 : gap.after;
    if (order == Victims::kIdleFirst) {
      ranks.push_back(next - previous * horizon);
    } else {
      ranks.push_back((next + (order == Victims::kConstantFirst && gap.constant ? horizon : 0)) * horizon -
                      previous);
    }
  }
  return ranks;
}

Selection::Selection(const Problem& problem, Choice choice, double margin)
    : problem_(problem), choice_(std::move(choice)), slack_({}) {
  const Table<double>& starts = problem.start_ms;
  spans_.reserve(problem.gaps.size());
  for (const Gap& gap : problem.gaps) {
    Span span{gap.after + 1, gap.before};
    if (margin > 0 && !gap.is_head() && !gap.constant) {
      const double gone = starts[gap.written + 1] + margin * problem.link.out_ms(gap.size);
      span.from =
          std::max(span.from, int(std::lower_bound(starts.begin(), starts.end(), gone) - starts.begin()));
    }
    if (margin > 0 && !gap.is_tail()) {
      const double fetched = starts[gap.before] - margin * problem.link.in_ms(gap.size);
      const auto later = int(std::upper_bound(starts.begin(), starts.end(), fetched) - starts.begin());
      span.until = std::min(span.until, later - 1);
    }
    spans_.push_back(span);
  }
  slack_ = Slack(initial_slack());
}

Table<Bytes> Selection::initial_slack() const {
  Table<Bytes> slack(problem_.excess.size());
  for (int g = 0; g < choice_.count(); ++g) {
    const Gap& gap = problem_.gaps[g];
    if (!choice_[g]) continue;
    if (spans_[g].from < spans_[g].until) {
      slack[spans_[g].from] += gap.size;
      slack[spans_[g].until] -= gap.size;
    }
    if (gap.is_head() && choice_[gap.twin]) slack[problem_.wrap] += gap.size;
  }
  std::partial_sum(slack.begin(), slack.end(), slack.begin());
  for (int k = 0; k < slack.count(); ++k) slack[k] -= problem_.excess[k];
  return slack;
}

void Selection::set(int g, bool chosen) {
  if (choice_[g] == chosen) return;
  const Gap& gap = problem_.gaps[g];
  const Bytes gain = chosen ? gap.size : -gap.size;
  choice_[g] = chosen;
  slack_.add(spans_[g].from, spans_[g].until, gain);
  if (gap.twin >= 0 && choice_[gap.twin]) slack_.add(problem_.wrap, problem_.wrap + 1, gain);
}

std::vector<int> Selection::cover(const Table<double>& ranks) {
  const int wrap = problem_.wrap;
  std::vector<int> added;
  if (slack_.least(0, wrap + 1) >= 0) return added;
  std::vector<int> by_start(problem_.gaps.size());
  std::iota(by_start.begin(), by_start.end(), 0);
  std::sort(by_start.begin(), by_start.end(), [&](int a, int b) { return spans_[a].from < spans_[b].from; });

  std::priority_queue<std::pair<double, int>> candidates;
  auto next = by_start.begin();
  for (int k = 0; k <= wrap; ++k) {
    for (; next != by_start.end() && (spans_[*next].from <= k || k == wrap); ++next) {
      candidates.emplace(ranks[*next], *next);
    }
    for (Bytes spare = slack_.least(k, k + 1); spare < 0 && !candidates.empty(); candidates.pop()) {
      const int g = candidates.top().second;
      const Gap& gap = problem_.gaps[g];
      const bool helps =
          k < wrap ? !choice_[g] && k < spans_[g].until : gap.is_tail() && !(choice_[g] && choice_[gap.twin]);
      if (helps) {
        set(g, true);
        if (gap.twin >= 0) set(gap.twin, true);
        added.push_back(g);
        spare += gap.size;
      }
    }
    // A tail that was chosen without its head, and passed over above, can still help at the wrap.
    if (k == wrap - 1) {
      for (int g = 0; g < choice_.count(); ++g) {
        if (problem_.gaps[g].is_tail()) candidates.emplace(ranks[g], g);
      }
    }
  }
  return added;
}

bool Selection::can_drop(int g) const {
  const Gap& gap = problem_.gaps[g];
  const bool at_wrap = gap.twin >= 0 && choice_[gap.twin];
  return !choice_[g] || (slack_.least(spans_[g].from, spans_[g].until) >= gap.size &&
                         (!at_wrap || slack_.least(problem_.wrap, problem_.wrap + 1) >= gap.size));
}

void Selection::prune(const std::vector<int>& gaps) {
  for (const int g : gaps) {
    const int twin = problem_.gaps[g].twin;
    if (!can_drop(g) || (twin >= 0 && !can_drop(twin))) continue;
    set(g, false);
    if (twin >= 0) set(twin, false);
  }
}

void Selection::trim_at_wrap() {
  const Table<Gap>& gaps = problem_.gaps;
  const double total_ms = problem_.start_ms[problem_.wrap];
  Bytes ahead = 0;
  double queued_ms = 0;
  // Heads are numbered in the order of their first uses, and tails in the order of their last uses.
  for (int g = 0; g < gaps.count(); ++g) {
    const Gap& head = gaps[g];
    if (!head.is_head() || !choice_[g] || !choice_[head.twin]) continue;
    const double fetched_ms = queued_ms + problem_.link.in_ms(head.size);
    if (fetched_ms > problem_.start_ms[head.before] && ahead + head.size <= problem_.limits.prefetch &&
        can_drop(g)) {
      set(g, false);
      ahead += head.size;
    } else {
      queued_ms = fetched_ms;
    }
  }
  queued_ms = 0;
  for (int g = gaps.count() - 1; g >= 0; --g) {
    const Gap& tail = gaps[g];
    if (!tail.is_tail() || tail.constant || !choice_[g] || !choice_[tail.twin]) continue;
    const double needed_ms = queued_ms + problem_.link.out_ms(tail.size);
    if (problem_.start_ms[tail.written + 1] + needed_ms > total_ms && can_drop(g)) {
      set(g, false);
    } else {
      queued_ms = needed_ms;
    }
  }
}

}  // namespace stepkit::budget
