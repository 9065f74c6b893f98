// What one step did.
#pragma once

#include <unordered_map>

#include "budget/engine/call_log.h"
#include "budget/engine/mark_times.h"
#include "budget/engine/store.h"

namespace stepkit::budget {

// Why the engine was called. Autograd restores in the reverse order of saving.
// An update is never refused, since it must not stop halfway.
enum class OpKind { kSave, kRestore, kUse, kUpdate };

// The bytes copied and the time taken. Index 0 is to the device, and 1 is to the host.
struct Traffic {
  double bytes[2] = {0, 0};
  double ms[2] = {0, 0};
};

struct Peaks {
  Bytes peak = 0, unswapped = 0, min_budget = 0;
};

// A part of a step, such as a forward pass, that was timed as a whole.
struct Phase {
  size_t first_op, end_op;
  double ms, host_ms;  // `host_ms` is the time that the host took to launch the phase
};

struct Measured {
  Trace trace;  // on a GPU, its calls' times leave out the waits for the host
  Timeline timeline;
  Traffic traffic;
  double forward_ms;
  double planning_ms;
  std::shared_ptr<const CallIndex> calls;  // null if the trace has none
  bool was_logged = false;                 // if not, any calls are an earlier run's
  double leaving_ms = 0;           // the stall at the step's end, while state is placed for the next step
  std::vector<double> waits_ms{};  // by op, for a GPU's step that was recorded whole: see MarkTimes
  std::vector<Phase> phases{};     // of the ops that were followed
};

// An op lasts from one call of the engine to the next. Buffers are numbered as in the trace: first those that
// the step inherits, then the others as they came.
class Recording {
 public:
  // A step with more ops still runs, but the rest of it is not recorded.
  static constexpr size_t kMostOps = 250'000;

  // Time within an op that is not the op's own work: planning, or one replay. Pauses are left out of the
  // trace, so it shows what the step would have done by itself, whichever plan it followed.
  struct Pause {
    bool is_replay = false;
    timing::Mark began{}, ended{};
    std::optional<timing::Mark> resumed{};  // if it waited for copies first
    Timeline::Work work{};                  // without the times
    Bytes uncertainty = 0;
  };

  // What an op did with memory. A step that follows a reference copies these.
  struct Figures {
    OpKind kind = OpKind::kUse;
    uint64_t signature = 0;
    uint64_t pattern = 0;
    uint64_t calls_key = 0;  // CallLog::key at the op's start; 0 unless calls were being logged
    Bytes saved_so_far = 0;
    ByKind resident_by_kind{};
    ByKind other_by_kind{};                     // what is known of other_bytes, at the op's start or end
    Bytes other_bytes = 0, other_at_start = 0;  // as in Op
    Temporaries temporaries{};                  // the rest of other_bytes
    Bytes replay_peak = 0;
    Bytes resident = 0;
    Bytes alive = 0;
    Bytes in_use = 0;
    Bytes uncertainty = 0;   // by how much other_bytes may be too high
    double indivisible = 1;  // the share of its growth that the op would have under any budget
    Bytes avoidable = 0;     // the part of its growth that it need not have

    bool has_calls_of(const Figures& other) const {
      return calls_key == other.calls_key || !calls_key || !other.calls_key;
    }
    Bytes growth() const { return other_bytes - other_at_start; }
    Bytes least_needed() const {
      const auto sure_growth = static_cast<double>(std::max<Bytes>(growth() - uncertainty - avoidable, 0));
      return in_use + other_at_start + static_cast<Bytes>(sure_growth * indivisible);
    }
  };

  struct Entry : Figures {
    std::vector<int> reads{}, writes{};
    timing::Mark called{};
    std::optional<timing::Mark> resumed{};  // if the call waited
    std::vector<std::shared_ptr<Copy>> copies{};
    std::vector<Pause> pauses{};
  };

  // Names a buffer in a way that holds in every step of a kind: by its number if the step inherits it, and
  // otherwise by how many were made before it.
  struct Place {
    bool is_inherited;
    Id count;
  };
  struct PlacedMove {
    Move::Kind kind;
    Place place;
  };
  // A call of the engine that may move buffers: an op, a replay or the like.
  struct Request {
    uint64_t signature;  // a hash of this request and all before it
    Usage before;        // if memory is counted; the peak is the highest since the previous request
    std::vector<PlacedMove> moves{};
    std::optional<Bytes> spare_limit{};
    std::vector<Place> freed{};  // the borrowed buffers that were found to be free before the next request
  };

  // What a passive step has to confirm at one hook; see passive.cpp.
  struct Sample {
    uint64_t details;
    std::optional<Usage> before;  // if usage was read; the peak is since the last sample that read it
    size_t ops;                   // the number of ops that had begun
  };

  struct Life {
    Bytes bytes;
    size_t ended_before = SIZE_MAX;
    size_t first_op = 0;
    bool is_state = false;
  };

  void add_buffer(Id id, Bytes bytes, bool is_state);
  const Life& life_of(int number) const { return lives_[static_cast<size_t>(number)]; }
  void note_new_id(Id id) { first_new_id = first_new_id.value_or(id), ++new_ids; }
  void remove_buffer(Id id);
  void note_freed(const std::vector<Id>& borrowed);
  bool is_inherited(Id id) const { return numbers.count(id) && numbers.at(id) < inherited; }
  Place place_of(Id id) const;
  Id id_at(Place place) const;
  // A hash of the next op and all before it.
  uint64_t signature_of(const std::vector<Use>& uses) const;
  // Like `signature_of`, but without the buffers and their sizes, so batches of different lengths share it.
  uint64_t pattern_of(const std::vector<Use>& uses, OpKind kind) const;
  // From its start until `end_following`, the step copies its ops' figures from `earlier_run`. At that point
  // it takes the run's first `kept_requests` requests, and adds `excess` to the copied memory levels.
  void begin_following(std::shared_ptr<Recording> earlier_run);
  void end_following(cuda::Queue queue, size_t kept_requests, Bytes excess);
  // Takes the reference's next op. On a GPU it times the step's phases, for pace.h.
  void follow_op(cuda::Queue queue);
  // A passive step records nothing, so it copies the reference's buffers, and later the first `ops` of its
  // ops.
  void take_buffers_of_reference();
  void take_ops_of_reference(size_t ops);
  void count_untimed(const std::vector<std::shared_ptr<Copy>>& copies);
  // Marks the point from which the step only waits for copies.
  void begin_leaving(cuda::Queue queue) { leaving_.emplace().set(queue); }
  void finish(cuda::Queue queue) { ended_.set(queue), entries.shrink_to_fit(), requests.shrink_to_fit(); }
  Peaks peaks() const;
  // An op's temporaries, with the memory that the program has kept since the run that named them.
  std::vector<Temporary> temporaries_of(const Entry& entry) const;
  bool has_moves() const;
  bool has_calls() const { return calls || earlier || (measured_ && measured_->calls); }
  // Waits for the step's work and copies.
  const Measured& measure();
  const std::optional<Measured>& if_measured() const { return measured_; }

  std::vector<Entry> entries;
  std::vector<Request> requests;
  std::vector<Sample> samples;
  size_t ops_before_samples = 0;
  bool has_dropped_graph = false;  // see Engine::note_dropped_graph
  bool was_passive = false;        // to its end
  // A step that departs while passive numbers its buffers as no other does, so it matches and yields no plan.
  bool has_departed_passively = false;
  std::vector<Id> ids;                  // the buffers, by number
  std::unordered_map<Id, int> numbers;  // while the step runs: of those that are alive
  // `measure` releases these three. `earlier` is a previous run of the same kind. It supplies the calls if
  // this run logged none, and otherwise the time of each call that was quicker in the earlier run.
  std::shared_ptr<CallLog> calls;
  std::shared_ptr<Recording> earlier, reference;
  std::optional<Id> first_new_id;
  Id new_ids = 0;  // of buffers made in the step, within the budget or not
  bool op_is_open = false;
  int inherited = 0;          // buffers that the step inherits
  Bytes inherited_bytes = 0;  // of state
  Bytes baseline = 0;         // other bytes at the start
  Bytes saved_so_far = 0, recomputed_bytes = 0;
  Bytes moved_bytes = 0;             // by the copies that are not timed
  std::optional<Bytes> exact_peak;   // of a step that has ended, where the allocator tells it
  std::optional<Peaks> final_peaks;  // of a step that has ended
  bool complete = true;
  // Set if backward makes gradients that no allocator counts. Fetching early would then raise the real peak.
  bool has_uncounted_growth = false;
  // Most of the step's copies out went to new pages of a spill file, which can be twenty times slower to
  // write. Their times are ignored: a plan for that speed would swap nothing, and so never measure again.
  bool wrote_new_pages = false;

 private:
  struct PhaseStart {
    size_t op;
    OpKind kind;
    timing::Mark mark{};
  };

  MarkTimes read_marks() const;
  void measure_followed(Measured& result) const;
  void measure_calls(Measured& result, const MarkTimes& times);

  std::vector<Life> lives_;
  std::vector<PhaseStart> phase_starts_;
  size_t followed_ops_ = 0;
  Bytes followed_excess_ = 0;
  std::optional<timing::Mark> began_, leaving_;
  timing::Mark ended_;
  std::optional<Measured> measured_;
};

}  // namespace stepkit::budget
