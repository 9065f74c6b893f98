#include "budget/planner/cuts.h"

#include <numeric>
#include <set>

#include "budget/planner/min_cut.h"

namespace stepkit::budget {

Table<int> segments_of(const Dataflow& flow, double parts) {
  const int calls = flow.calls();
  // Indexed by the first call after a boundary: the recomputable bytes that cross it, the discardable bytes
  // that are made before it, and how many overwritten temporaries cross it.
  Table<double> crossing(static_cast<size_t>(calls) + 2), before(static_cast<size_t>(calls) + 1);
  Table<int> unholdable(crossing.size());
  for (const Dataflow::Node& value : flow.values) {
    if (value.has_gap) before[value.maker + 1] += static_cast<double>(value.size);
    if (!value.can_recompute || value.last_reader < 0) continue;
    for (const auto& [call, sign] : {std::pair(value.maker, 1), std::pair(value.last_reader, -1)}) {
      crossing[call + 1] += sign * static_cast<double>(value.size);
      unholdable[call + 1] += sign * value.overwritten;
    }
  }
  std::partial_sum(crossing.begin(), crossing.end(), crossing.begin());
  std::partial_sum(unholdable.begin(), unholdable.end(), unholdable.begin());
  std::partial_sum(before.begin(), before.end(), before.begin());

  const double most = before.back() / parts;
  Table<int> starts{0};
  while (before.back() - before[starts.back()] > most) {
    int best = calls;
    for (int call = starts.back() + 1; call < calls; ++call) {
      const double bytes = before[call] - before[starts.back()];
      if (bytes > most && best < calls) break;
      if (bytes < 0.4 * most || unholdable[call]) continue;
      // Of boundaries that about as few bytes cross, take the last, which makes the fewest segments.
      if (best == calls || crossing[call] <= 1.02 * crossing[best]) best = call;
    }
    if (best == calls) break;
    starts.push_back(best);
  }
  starts.push_back(calls);
  return starts;
}

std::vector<Table<int>> blocks_of(const Dataflow& flow) {
  constexpr int kFewestCallsInBlock = 4;
  std::set<int> depths;
  for (const Call& call : flow.trace.calls) depths.insert(call.depth);
  depths.erase(INT_MAX);
  std::vector<Table<int>> levels;
  for (const int depth : depths) {
    Table<int> starts{0};
    for (int call = 1; call <= flow.calls(); ++call) {
      if (call == flow.calls() || flow.call(call).depth <= depth) starts.push_back(call);
    }
    if (starts.count() * kFewestCallsInBlock > flow.calls()) break;
    if (starts.count() > 2) levels.push_back(std::move(starts));
  }
  return levels;
}

// On the source's side are the calls that are replayed, and the buffers that an op or a replay needs. A
// needed buffer costs its price unless its call is on that side too.
Recomputed cheapest_at(const Dataflow& flow, const Table<int>& segments, double price) {
  const auto call_node = [](int call) { return 2 + call; };
  const auto value_node = [&](int value) { return 2 + flow.calls() + value; };
  Table<int> segment(flow.trace.calls.size());
  for (int s = 0; s + 1 < segments.count(); ++s)
    std::fill(segment.begin() + segments[s], segment.begin() + segments[s + 1], s);

  MinCut cut(value_node(flow.values.count()));
  Table<char> is_open(flow.values.size());  // false for a buffer that is in memory whatever is chosen
  for (int v = 0; v < flow.values.count(); ++v) {
    const Dataflow::Node& value = flow.values[v];
    const bool crosses =
        value.can_recompute && value.last_reader >= 0 && segment[value.last_reader] != segment[value.maker];
    if (!(is_open[v] = (value.can_recompute || value.is_temporary()) && !crosses)) continue;
    if (value.overwritten && !value.can_recompute) continue;
    const double cost = value.overwritten ? MinCut::kUncuttable : price * static_cast<double>(value.size);
    if (value.has_gap) cut.add_edge(MinCut::kSource, value_node(v), cost);
    cut.add_edge(value_node(v), value.can_recompute ? call_node(value.maker) : MinCut::kSink, cost);
  }
  for (int c = 0; c < flow.calls(); ++c) {
    if (!flow.can_replay[c]) continue;
    cut.add_edge(call_node(c), MinCut::kSink, flow.call(c).ms);
    for (const int input : flow.call(c).reads) {
      if (is_open[input]) cut.add_edge(call_node(c), value_node(input), MinCut::kUncuttable);
    }
  }
  cut.solve();
  Recomputed choice = flow.nothing();
  for (int v = 0; v < flow.values.count(); ++v) {
    const Dataflow::Node& value = flow.values[v];
    choice[v] |= is_open[v] && value.can_recompute && cut.is_on_source_side(call_node(value.maker));
  }
  return choice;
}

}  // namespace stepkit::budget
