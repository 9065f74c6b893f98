#include "budget/engine/lingering.h"

#include "budget/planner/dataflow.h"

namespace stepkit::budget {

Trace with_lingering(Trace trace, const Recording& run, Linger which) {
  const auto is_new = [&](int buffer) { return buffer >= run.inherited && !run.life_of(buffer).is_state; };
  if (trace.calls.empty() || std::none_of(trace.persistent.begin(), trace.persistent.end(), is_new))
    return trace;
  const Table<Dataflow::Node> buffers = Dataflow(trace, kUnlimited).values;
  const int ops = static_cast<int>(trace.ops.size()), count = static_cast<int>(run.ids.size());
  // The op in which a buffer dies, or `ops` if it outlives the step.
  const auto end_of = [&](int buffer) {
    return static_cast<int>(std::min(run.life_of(buffer).ended_before, trace.ops.size() + 1)) - 1;
  };
  const auto is_saved_in_step = [&](int buffer) { return is_new(buffer) && buffers[buffer].last_op >= 0; };
  // What replays have read lives on after its last use anyway. It lingers if it dies together with a graph.
  std::set<int> graph_ends;
  for (const int buffer : trace.persistent) {
    if (is_saved_in_step(buffer)) graph_ends.insert(end_of(buffer));
  }
  Table<int> next_restore(trace.ops.size() + 1, ops);
  for (int op = ops - 1; op >= 0; --op)
    next_restore[op] =
        run.entries[static_cast<size_t>(op)].kind == OpKind::kRestore ? op : next_restore[op + 1];
  std::set<int> moved;
  for (int buffer = run.inherited; buffer < count; ++buffer) {
    const int end = end_of(buffer);
    if (!is_saved_in_step(buffer) || end <= buffers[buffer].last_op || !graph_ends.count(end)) continue;
    const bool is_safe = end < next_restore[buffers[buffer].first_op];
    if (which == Linger::kAlways || (is_safe && (which != Linger::kIfMade || buffers[buffer].maker >= 0)))
      moved.insert(buffer), trace.lingering.push_back({buffer, end});
  }
  // What the step inherits and only frees is what the previous one left, and so is counted by `overlap`.
  for (int buffer = 0; which == Linger::kAlways && graph_ends.count(ops) && buffer < run.inherited;
       ++buffer) {
    if (run.life_of(buffer).is_state || buffers[buffer].last_op >= 0 || end_of(buffer) == ops) continue;
    trace.sizes[static_cast<size_t>(buffer)] = 0;
    trace.overlap = std::max(trace.overlap, end_of(buffer) + 1);
  }
  std::vector<int>& persistent = trace.persistent;
  persistent.erase(
      std::remove_if(persistent.begin(), persistent.end(), [&](int v) { return moved.count(v); }),
      persistent.end());
  return trace;
}

Bytes lingering_bytes(const Trace& trace) {
  Bytes bytes = 0;
  for (const Lingering& each : trace.lingering) bytes += trace.sizes[static_cast<size_t>(each.buffer)];
  return bytes;
}

}  // namespace stepkit::budget
