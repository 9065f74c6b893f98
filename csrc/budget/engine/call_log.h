// The calls of one step, as logged by a front end that can replay them.
//
// A *value* is a piece of memory at one version. A call's *outputs* are the values that it makes: first the
// *hidden* ones, which it saves for backward and does not return, and then the others. A hidden output may
// be a dropout *mask*. A mask is rebuilt from a packed copy, which the call's replay reads too.
//
// A call is a *last resort* if a later step may write to its inputs or outputs unseen, although the step of
// its trial did not. Its replay would then fail its checksum, and backward would raise an error. So a plan
// replays last resorts only where it would otherwise be refused for having to swap.
#pragma once

#include "budget/engine/client.h"

namespace stepkit::budget {

// A point in a step: within `op`, after the first `pauses` of that op's pauses.
struct Moment {
  timing::Mark mark;  // not set in the follow mode
  int op = 0, pauses = 0;
};

struct CallLog {
  struct LoggedValue {
    Bytes bytes = 0;
    Id buffer = -1;                // once it is saved or held
    bool is_lasting = false;       // the program keeps it anyway
    bool is_replay_input = false;  // kept for a replay, so its buffer may outlive its last use
    bool is_overwritten = false;
    bool can_be_read = true;   // by a replay
    bool can_be_made = false;  // by a replay
    int readable_from = -1;    // the first call whose replay may read the value
  };
  struct Entry {
    uint64_t key = 0;  // a hash of this call and all before it, without sizes
    std::vector<int> reads;
    int first_output = 0, outputs = 0;
    std::vector<Moment> moments;      // its start, the saving of each hidden output, and its end
    int mask = -1, packed_mask = -1;  // values
    bool can_replay = false, is_last_resort = false;
    int depth = 0;      // as in Call
    double growth = 1;  // the most that a replay allocates, for each byte of the outputs
  };

  std::vector<LoggedValue> values;
  std::vector<Entry> calls;
  uint64_t key = 1;             // the hash of all calls so far
  double pass_ms_per_byte = 0;  // to read or write memory once
};

// Maps a trace's buffers and calls back to the log that they were made from.
struct CallIndex {
  struct Mask {
    int buffer, packed;  // buffers of the trace; `buffer` is -1 if the mask cannot be recomputed
    int stage;           // the call of the trace that drew it, or -1
    double drawing_ms;   // the time of `stage` if its replay draws the mask again
  };

  std::vector<uint64_t> keys;     // by call of the log
  std::vector<char> is_lasting;   // by value
  std::vector<int> values;        // by buffer of the trace: the log's value, or -1
  std::vector<int> sources;       // by call of the trace: the log's call
  std::vector<int> last_resorts;  // calls of the trace
  std::vector<Mask> masks;
  double logging_ms = 0;  // an estimate of the host's time to make the log and to pack the masks
};

// What a plan asks of the front end while the calls first run.
struct CallPlan {
  CallPlan(std::shared_ptr<const CallIndex> of_trace, const Trace& trace, const Plan& plan,
           bool with_packed_masks);

  std::shared_ptr<const CallIndex> index;
  bool packs_masks;                                   // if not, replays draw them again
  int last_replay_of_all = -1;                        // the op that it serves
  bool discards_lingering = false, abandons = false;  // see lingering.h
  std::vector<char> is_replayed;    // by call of the log, even if only for a lingering buffer
  std::vector<int> last_replay;     // by call of the log: the op that its last planned replay serves, or -1
  std::vector<char> is_recomputed;  // by value
  std::vector<int> discards;        // by value: how often it is discarded before its last use
  std::vector<char> is_discarded_after_use;  // by buffer of the trace
};

// Adds the calls that can be replayed to a trace of the step's buffers, which are given by number. `work_ms`
// is the time in ops up to a moment.
CallIndex add_calls(const CallLog& log, const std::vector<Id>& buffers,
                    const std::function<double(const Moment&)>& work_ms, Trace& trace);
// Changes the trace so that replays draw their masks again, which is slower but holds no packed masks.
Trace without_packed_masks(Trace trace, const CallIndex& index);
// Clears the writes of the last resorts, so that no plan replays them.
void drop_last_resorts(Trace& trace, const CallIndex& index);

}  // namespace stepkit::budget
