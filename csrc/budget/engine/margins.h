// Every amount of memory that a budget leaves unused, each with its reason.
#pragma once

#include "budget/trace.h"

namespace stepkit::budget {

// How much more memory a step may take on its next run. A GPU's allocator, for example, reuses blocks that
// are up to 1 MiB too large. Steps whose memory differs by less than this are of one kind.
inline Bytes drift_of(Bytes budget) { return std::min<Bytes>(budget / 16, 16 << 20); }

// With a CPU budget of at least this size, the process is to grow by at most the budget plus a tenth.
inline constexpr Bytes kLeastBudgetForHeap = 96 << 20;

// Whatever the CPU's budget is, the libraries' buffers and the allocator's holes take about 18 MiB. Past the
// first 1,000 ops of a step, autograd's graph, the recordings and the planner's search take more for each op.
// What the extra tenth of the budget does not cover is left free, up to a quarter of the budget.
inline Bytes room_for_heap(Bytes budget, size_t ops) {
  const Bytes heap = (18 << 20) + (13 << 10) * std::max<Bytes>(static_cast<Bytes>(ops) - 1000, 0);
  return budget < kLeastBudgetForHeap ? 0 : std::clamp<Bytes>(heap - budget / 10, 0, budget / 4);
}

// Each op of a cached step takes about 2 KiB of the heap, so many long steps could outgrow a small budget.
inline size_t most_cached_ops(Bytes budget) {
  return static_cast<size_t>(std::max<Bytes>(budget / 16, 16 << 20) / (2 << 10));
}

// What a step that does not fit leaves free, where all tensors are counted. Besides the drift, it covers the
// memory that libraries take from elsewhere, and on the CPU the holes between the allocator's blocks. It is
// small where recomputing has to make all of the room.
inline Bytes margin_of(Bytes budget, size_t ops, bool is_on_cpu, bool may_swap) {
  if (!is_on_cpu) return drift_of(budget + budget / 2);
  const Bytes least = drift_of(budget + budget / 2) / 32 + room_for_heap(budget, ops);
  return may_swap ? std::max(drift_of(2 * budget), least) : least;
}

// A plan without swapping gives up its `whole` margin in steps, each of which costs a search. Half is tried
// only if `whole` is over 2 MiB. Before none, a GPU tries a little for the checksums of discarded buffers,
// which no plan counts.
inline Bytes next_smaller_margin(Bytes margin, Bytes whole, bool is_on_cpu) {
  if (margin > whole / 2 && whole > (2 << 20)) return whole / 2;
  return !is_on_cpu && margin > whole / 64 ? whole / 64 : 0;
}

// A plan leaves more than the engine does, because one that underestimates would force unplanned swaps.
inline Bytes plan_margin_of(Bytes margin) { return margin + margin / 8; }

// On the CPU, an update computes on the host copies of state. Their pages are resident until they are
// dropped.
inline Bytes room_for_mapped_pages(Bytes budget, Bytes absent) {
  return std::min({absent, budget / 3, Bytes{96} << 20});
}

// The most memory that the CPU's allocator may keep, spare pages included. Pages that it returns within a
// step cost page faults in every step, so it may fill the margin, unless state's host copies need that room.
inline Bytes spare_limit_of(Bytes budget, size_t ops, Bytes margin, bool has_state_on_host) {
  // A plan without swapping may have given up some room for the heap. What it kept is twice `margin`.
  const Bytes for_heap = std::min(room_for_heap(budget, ops), 2 * margin);
  return budget - std::max(has_state_on_host ? margin : 0, for_heap);
}

// In a step with no plan, this much is copied ahead of its eviction, and twice as much ahead of its use.
inline Bytes lookahead_of(Bytes budget) { return budget / 8; }

// Trimming malloc's heap costs page faults later, so the heap may first grow by this much.
// `has_large_tensors` is false where stepkit's allocator serves those, and the heap has only small ones.
inline Bytes heap_tolerance_of(Bytes budget, Bytes on_host, bool has_large_tensors) {
  return std::max<Bytes>(std::min(on_host / 16, budget / (has_large_tensors ? 2 : 64)), 4 << 20);
}

}  // namespace stepkit::budget
