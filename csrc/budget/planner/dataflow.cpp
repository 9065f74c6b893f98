#include "budget/planner/dataflow.h"

#include <climits>
#include <utility>

namespace stepkit::budget {
namespace {

// Uses of a buffer that are at most this many ops apart are taken to belong to one backward pass.
constexpr int kOpsWithinAPass = 8;

}  // namespace

Dataflow::Dataflow(const Trace& whole, Bytes budget) : trace(whole), values(whole.sizes.size()) {
  for (int v = 0; v < values.count(); ++v) values[v].size = trace.sizes[static_cast<size_t>(v)];
  for (const int v : trace.persistent) values[v].persistent = true;
  for (const int v : trace.overwritten) values[v].overwritten = true;
  for (const auto& [v, until] : trace.lingering) values[v].lingers_until = std::min(until, ops() - 1);
  for (int k = 0; k < ops(); ++k) {
    total_ms += op(k).ms;
    op(k).for_each_buffer([&](int v) {
      Node& value = values[v];
      if (value.first_op < 0) {
        value.first_op = k;
      } else if (!value.persistent && k - value.last_op > std::min(kOpsWithinAPass, 1 + ops() / 16)) {
        waits.push_back({v, value.last_op, k});
      }
      value.last_op = k;
    });
  }
  for (int c = 0; c < calls(); ++c) {
    bool has_inputs = true;
    for (const int v : call(c).reads) {
      values[v].last_reader = c;
      has_inputs &= !values[v].overwritten || values[v].can_recompute;
    }
    can_replay.push_back(has_inputs);
    for (const int v : call(c).writes) {
      values[v].maker = c;
      values[v].can_recompute = has_inputs && !values[v].persistent;
    }
  }
  find_levels();
  find_gaps(budget);
  for (Node& value : values) {
    value.has_gap |= value.can_recompute && value.size > 0 && value.lingers_until >= 0;
    // A buffer that dies in forward, with a dropped graph, is like a temporary to any replay.
    const bool dies_early = calls() > 0 && value.last_op <= call(calls() - 1).op;
    value.can_recompute &= value.is_temporary() || value.has_gap || dies_early;
    can_discard |= value.has_gap;
  }
}

Recomputed Dataflow::nothing() const {
  Recomputed choice;
  for (const Node& value : values) choice.push_back(value.overwritten);
  return choice;
}

void Dataflow::find_levels() {
  Table<Bytes> born(trace.ops.size()), freed(trace.ops.size());
  Bytes alive = 0;
  for (const Node& value : values) {
    if (value.persistent) {
      alive += value.size;
    } else if (value.last_op >= 0) {
      born[value.first_op] += value.size, freed[value.last_op] += value.size;
    }
  }
  persistent_bytes = alive;
  for (int k = 0; k < ops(); ++k) {
    level_before.push_back(alive + op(k).other_at_start);
    level.push_back((alive += born[k]) + op(k).other_bytes);
    alive -= freed[k];
  }
}

// A buffer is worth discarding only while some op is over the budget: between forward and backward, and then
// between backward passes over a retained graph. A gap after the buffer's first counts only if an op in it
// uses an older buffer, which shows that the backward pass has gone on to earlier layers.
void Dataflow::find_gaps(Bytes budget) {
  Table<int> over_before{0}, oldest(trace.ops.size(), INT_MAX), previous(values.size(), -1);
  Table<Bytes> changes(trace.ops.size() + 1);
  for (const auto& [v, until] : trace.lingering) {
    changes[values[v].last_op + 1] += values[v].size, changes[values[v].lingers_until + 1] -= values[v].size;
    if (until == ops()) changes[0] += values[v].size, changes[trace.overlap] -= values[v].size;
  }
  Bytes lingering = 0;
  for (int k = 0; k < ops(); ++k) {
    const Bytes bytes = level[k] + (lingering += changes[k]);
    peak = std::max(peak, bytes);
    over_before.push_back(over_before.back() + (bytes > budget));
  }
  for (int k = 0; k < ops(); ++k) {
    op(k).for_each_buffer([&](int v) {
      Node& value = values[v];
      if (!value.persistent) oldest[k] = std::min(oldest[k], value.first_op);
      const int used = std::exchange(previous[v], k);
      if (used < 0 || !value.can_recompute || value.size == 0) return;
      const int after = std::max(used, call(std::max(value.maker, value.last_reader)).op);
      if (after + 1 >= k || over_before[k] == over_before[after + 1]) return;
      const auto is_older = [&](int first_op) { return first_op < value.first_op; };
      if (value.has_gap && (k - after <= kOpsWithinAPass ||
                            std::none_of(oldest.begin() + after + 1, oldest.begin() + k, is_older)))
        return;
      value.has_gap = true;
      discards.push_back({after, v});
      returns.push_back({k, v});
    });
  }
  std::stable_sort(discards.begin(), discards.end(), [](Event a, Event b) { return a.op < b.op; });
}

}  // namespace stepkit::budget
