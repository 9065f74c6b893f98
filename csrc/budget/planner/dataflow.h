// A trace restated for recomputation: which call makes each buffer, and when the buffer could be absent.
#pragma once

#include "budget/planner/problem.h"

namespace stepkit::budget {

// For each buffer, whether it is recomputed. Any other buffer is held for as long as a replay needs it.
using Recomputed = Table<char>;

struct Dataflow {
  // What is known of one buffer.
  struct Node {
    Bytes size = 0;
    int maker = -1, last_reader = -1;  // calls
    int first_op = -1, last_op = -1;
    int lingers_until = -1;  // an op
    bool persistent = false, overwritten = false;
    bool has_gap = false;  // idle at some time when discarding it would help
    bool can_recompute = false;

    bool is_temporary() const { return last_op < 0 && !persistent; }
  };
  // In `discards`, the buffer can be discarded after `op`. In `returns`, it is needed again for `op`.
  struct Event {
    int op, buffer;
  };

  // A buffer is unused between two ops that are far apart.
  struct Wait {
    int buffer, after, before;
  };

  Dataflow(const Trace& whole, Bytes budget);

  const Call& call(int index) const { return trace.calls[static_cast<size_t>(index)]; }
  const Op& op(int index) const { return trace.ops[static_cast<size_t>(index)]; }
  int calls() const { return static_cast<int>(trace.calls.size()); }
  int ops() const { return static_cast<int>(trace.ops.size()); }
  // The choice that discards nothing. It marks only the overwritten temporaries, which cannot be held.
  Recomputed nothing() const;

  const Trace& trace;
  Table<Node> values;
  Table<char> can_replay;
  std::vector<Event> discards, returns;  // sorted by op
  std::vector<Wait> waits;               // of the buffers that are not persistent
  // By op, with nothing moved or discarded: the memory in use during the op, and just before the op.
  Table<Bytes> level, level_before;
  Bytes persistent_bytes = 0;
  Bytes peak = 0;  // the highest level, with the buffers that linger
  bool can_discard = false;
  double total_ms = 0;

 private:
  void find_levels();
  void find_gaps(Bytes budget);
};

}  // namespace stepkit::budget
