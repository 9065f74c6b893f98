// What a step does with its buffers, and a plan for moving and recomputing them.
#pragma once

#include <algorithm>
#include <array>
#include <climits>
#include <cstdint>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

namespace stepkit::budget {

using Bytes = int64_t;
// More than any trace holds, yet a few of these can be added without overflow.
inline constexpr Bytes kUnlimited = Bytes{1} << 60;

struct Op {
  double ms = 0;
  std::vector<int> reads;
  std::vector<int> writes;
  Bytes other_bytes = 0;
  Bytes other_at_start = 0;  // the part of other_bytes that is in use during a replay just before the op

  template <class Visit>
  void for_each_buffer(Visit visit) const {
    std::for_each(writes.begin(), writes.end(), std::for_each(reads.begin(), reads.end(), visit));
  }
};

// A part of an op that can be run again later, a *replay*, to make its `writes` anew from its `reads`.
struct Call {
  double ms = 0;
  std::vector<int> reads;
  std::vector<int> writes;
  int op = 0;
  Bytes other_bytes = 0;  // needed while the call runs, besides its buffers
  // The shallowest nesting of modules since the previous call. A low depth marks a boundary between blocks.
  int depth = INT_MAX;
  // Whether this call is a later *stage* of the previous call, and so runs only straight after it. Its
  // other_bytes then include the earlier stages' writes. A saved trace lacks this flag, which can only
  // overstate the memory that a replay needs.
  bool is_later_stage = false;

  // other_bytes without `kept`, the earlier stages' writes that the replay keeps and so has already counted.
  Bytes other_bytes_besides(Bytes kept) const { return std::max<Bytes>(other_bytes - kept, 0); }
};

// A buffer that the program keeps after its last use, and might use again. It dies in the op `until`, or
// outlives the step if there is no such op. Up to then it is held, or else what could make it again is.
struct Lingering {
  int buffer, until;
};

// A buffer lives from its first op to its last. A persistent buffer always lives, and the trace repeats.
// A buffer that only calls use is a *temporary*: it counts in the ops' other_bytes, unless a plan holds it.
struct Trace {
  std::vector<Bytes> sizes;
  std::vector<Op> ops;
  std::vector<int> persistent;
  std::vector<Call> calls{};
  std::vector<int> overwritten{};  // temporaries that cannot be held
  // Only the engine sets these two; see engine/lingering.h.
  std::vector<Lingering> lingering{};
  int overlap = 0;  // the ops of the next step through which the buffers that outlive this one linger
};

struct Link {
  double out_gb_per_s;
  double in_gb_per_s;
  // The share of a copy's duration by which it delays the ops. On the CPU, copies and ops share the cores.
  double drag = 0;

  double out_ms(Bytes bytes) const { return static_cast<double>(bytes) / out_gb_per_s / 1e6; }
  double in_ms(Bytes bytes) const { return static_cast<double>(bytes) / in_gb_per_s / 1e6; }
};

struct Limits {
  Bytes budget;
  Bytes prefetch = kUnlimited;
  bool may_swap = true;
  double effort = 1;      // the share of its usual work that the search may do
  double logging_ms = 0;  // the time to log a step's calls, charged only to a plan that replays any
  double runs = 8;        // how many steps the plan is expected to serve
};

// kHold keeps a buffer that the program is done with, and kDiscard frees one without a copy. kRecompute
// replays the call that made a buffer; several in a row for one call are one replay.
struct Action {
  enum Kind { kCopyOut, kRelease, kCopyIn, kDiscard, kHold, kRecompute };
  Kind kind;
  int buffer;
  int before_op;
};

struct Plan {
  std::vector<Action> actions;
  std::vector<int> resident_at_start;
  // Where buffers linger: all that replays have to be able to make, even if no action says so.
  std::vector<int> recomputable{};
};

// What memory is for.
enum Kind { kWeights, kGradients, kOptimizer, kSaved, kOther };
// The bytes of each Kind except kOther, which is whatever remains of the total.
using ByKind = std::array<Bytes, kOther>;
inline Bytes sum_of(const ByKind& kinds) { return std::accumulate(kinds.begin(), kinds.end(), Bytes{0}); }

// A step over time, simulated or measured. The gaps between ops and replays are stalls.
struct Timeline {
  struct Work {
    double start_ms;
    double end_ms;
    Bytes bytes;
    Bytes unswapped_bytes;
    ByKind by_kind{};
  };
  struct Transfer {
    bool outward;
    double start_ms;
    double end_ms;
    Bytes bytes;
  };
  std::vector<Work> ops;
  std::vector<Work> replays;
  std::vector<Transfer> copies;
  double total_ms = 0;
  double stall_ms = 0;
  Bytes peak_bytes = 0;
  bool peak_is_exact = true;  // if false, peak_bytes is an upper bound
  Bytes unswapped_peak_bytes = 0;
  Bytes min_budget = 0;
  Bytes moved_bytes = 0;
  Bytes recomputed_bytes = 0;  // of buffers that ops use
  double recompute_ms = 0;

  double copying_ms() const {
    double ms = 0;
    for (const Transfer& copy : copies) ms += copy.end_ms - copy.start_ms;
    return ms;
  }
};

struct BudgetError : std::runtime_error {
  BudgetError(const std::string& message, Bytes at_least) : runtime_error(message), min_budget(at_least) {}
  Bytes min_budget;
};

// Throws a ValueError that names the first fault. The planner and the simulator take only checked traces.
void check(const Trace& trace);

// A size for messages, such as "3.20 GiB".
std::string size_text(Bytes bytes);

}  // namespace stepkit::budget
