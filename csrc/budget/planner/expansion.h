// What a step does once it is known which buffers are recomputed.
//
// When an op wants a discarded buffer, a *burst* of replays comes before it: the buffer's call, and those of
// all inputs that are absent too, in their original order. Every discarded buffer that they make is kept. A
// temporary is freed after the burst's last use of it. An input that is not recomputed is held until the last
// burst that depends on it has ended. csrc/torch/replayer.cpp follows the same rules in a real step.
//
// A lingering buffer is treated as the input of a burst that comes when it dies, and that takes nothing.
#pragma once

#include "budget/planner/dataflow.h"
#include "budget/planner/planner.h"

namespace stepkit::budget {

class Expansion {
 public:
  // One entry of the expanded trace: an op, or a replay that runs before that op.
  struct Step {
    int op, call;  // `call` is the replayed call, or -1 for the op itself
    double ms;
    Bytes level;            // the memory in use, with nothing swapped
    Bytes unswappable;      // the part of a replay's level that cannot be swapped; 0 for an op
    Bytes other_bytes = 0;  // what a replay needs besides its buffers
    Bytes idle = 0;         // the part of the level that is unused for long enough to be worth swapping
  };

  explicit Expansion(const Dataflow& flow) : flow_(flow) {}

  // Lists the Steps for `choice`. Returns false if it would replay several times as many calls as there are.
  bool expand(const Recomputed& choice);
  const Table<Step>& steps() const { return steps_; }
  double replay_ms() const { return replay_ms_; }
  bool is_read_by_replay(int buffer) const { return first_read_[buffer] >= 0; }
  bool needs_calls() const { return replay_ms_ > 0 || discards_lingering_; }
  // Computes each Step's `idle` and idle_buffer_bytes(), which only a plan that may swap needs.
  void count_idle();
  // The size of the buffer that a typical idle byte is in.
  double idle_buffer_bytes() const { return idle_buffer_bytes_; }
  // Plans the swapping that is still needed, and gives the actions for the original trace.
  Plan plan(Limits limits, Link link) const;

 private:
  // Time in memory, between two Steps, that the original trace does not have: a replay refills a discarded
  // buffer, a replay makes a temporary for its burst, or an input is held for later replays.
  struct Stay {
    enum Kind { kRefilled, kTemporary, kHeld } kind;
    int buffer, from, to;
    int last_read = -1;
  };
  struct Discard {
    int after, buffer;
  };

  bool is_absent(int buffer, int op) const;
  void burst(int buffer, int op);
  void hold_inputs();
  Trace as_trace(Table<int>& originals) const;

  const Dataflow& flow_;
  const Recomputed* choice_ = nullptr;
  Table<Step> steps_;
  Table<Stay> stays_;
  std::vector<Discard> discards_;
  Table<int> step_of_op_;
  Table<char> is_discarded_;
  Bytes discarded_bytes_ = 0;
  bool discards_lingering_ = false;
  double replay_ms_ = 0, idle_buffer_bytes_ = 0;
  // By call: the end of the last burst that replays it or depends on it, or -1.
  Table<int> needed_until_;
  // By buffer: the first and last replays that read it, or -1.
  Table<int> first_read_, last_read_;
  Table<int> burst_;
  Table<Bytes> changes_;
};

}  // namespace stepkit::budget
