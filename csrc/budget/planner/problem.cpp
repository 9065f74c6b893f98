#include "budget/planner/problem.h"

#include <algorithm>

#include "core/errors.h"

namespace stepkit::budget {
namespace {

struct Life {
  Bytes size = 0;
  bool persistent = false;
  bool constant = false;
  int last = -1;
  // Updated as the ops are walked: the latest use, the latest write, and the index of the head gap.
  int previous = -1;
  int written = -1;
  int head = -1;
};

Table<Life> lives_in(const Trace& trace) {
  Table<Life> lives;
  for (const Bytes size : trace.sizes) lives.push_back({size});
  for (const int buffer : trace.persistent) lives[buffer].persistent = lives[buffer].constant = true;
  int position = 0;
  for (const Op& op : trace.ops) {
    for (const int buffer : op.reads) lives[buffer].last = position;
    for (const int buffer : op.writes) lives[buffer].last = position, lives[buffer].constant = false;
    ++position;
  }
  return lives;
}

}  // namespace

Problem::Problem(const Trace& trace, Limits within, Link speeds)
    : limits(within), link(speeds), wrap(static_cast<int>(trace.ops.size())) {
  const size_t positions = trace.ops.size() + 1;
  for (auto* table : {&ms, &start_ms}) table->resize(positions);
  for (auto* table : {&other, &excess, &allocated, &freed, &idle_constant}) table->resize(positions);
  Table<Life> lives = lives_in(trace);
  Bytes constant_bytes = 0, unused_bytes = 0;
  for (const Life& life : lives) {
    if (life.persistent) (life.last < 0 ? unused_bytes : persistent_bytes) += life.size;
    if (life.constant && life.last >= 0) constant_bytes += life.size;
  }

  Bytes alive = persistent_bytes, most_needed = 0;
  int neediest = 0;
  for (int k = 0; k < wrap; ++k) {
    const Op& op = trace.ops[static_cast<size_t>(k)];
    Bytes needed = other[k] = op.other_bytes;
    idle_constant[k] = constant_bytes;
    // Writes come first, so that a buffer in both lists counts as written.
    for (const std::vector<int>* buffers : {&op.writes, &op.reads}) {
      for (const int buffer : *buffers) {
        Life& life = lives[buffer];
        if (life.previous == k || life.size == 0) continue;
        const bool is_new = life.previous < 0 && !life.persistent;
        if (is_new) {
          allocated[k] += life.size;
        } else if (life.previous < 0 || life.previous < k - 1) {
          if (life.previous < 0) life.head = gaps.count();
          gaps.push_back({buffer, life.size, life.previous, k, life.written, -1, life.constant});
        }
        life.previous = k;
        if (is_new || buffers == &op.writes) life.written = k;
        if (life.last == k && life.persistent) {
          gaps[life.head].twin = gaps.count();
          gaps.push_back({buffer, life.size, k, wrap, life.written, life.head, life.constant});
        } else if (life.last == k) {
          freed[k] += life.size;
        }
        needed += life.size;
        idle_constant[k] -= life.constant ? life.size : 0;
      }
    }
    if (needed > most_needed) most_needed = needed, neediest = k;
    excess[k] = (alive += allocated[k]) + other[k] - limits.budget;
    alive -= freed[k];
    start_ms[k + 1] = start_ms[k] + (ms[k] = op.ms);
  }
  if (most_needed > limits.budget) {
    throw BudgetError(concat("op ", neediest, " needs ", size_text(most_needed),
                             " at once (budget: ", size_text(limits.budget),
                             "). Raise the budget to at least ", most_needed, " bytes"),
                      most_needed);
  }
  excess[wrap] = persistent_bytes - limits.budget;

  const Bytes largest = *std::max_element(excess.begin(), excess.end());
  fits = largest <= 0;
  for (int buffer = 0; buffer < lives.count(); ++buffer) {
    const Life& life = lives[buffer];
    if (life.persistent && (life.last >= 0 || largest + unused_bytes <= 0)) persistent.push_back(buffer);
  }
}

}  // namespace stepkit::budget
