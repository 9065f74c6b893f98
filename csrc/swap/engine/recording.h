// What one step did.
#pragma once

#include <unordered_map>

#include "swap/engine/call_log.h"

namespace stepkit::swap {

// Why the engine was called. Autograd restores in the reverse order of saving.
// An update is never refused, since it must not stop halfway.
enum class OpKind { kSave, kRestore, kUse, kUpdate };

// Bytes and milliseconds copied so far, each way.
struct Traffic {
  double bytes[2] = {0, 0};
  double ms[2] = {0, 0};
};

struct Peaks {
  Bytes peak = 0, unswapped = 0, min_budget = 0;
};

struct Measured {
  Trace trace;
  Timeline timeline;
  Traffic traffic;
  double forward_ms;
  std::shared_ptr<const CallIndex> calls;  // null if the trace has none
};

// An op lasts from one call of the engine to the next. Buffers are numbered as in the trace: first those that
// the step inherits, then the others as they came.
class Recording {
 public:
  // Past this the step is still run, but no more is written down.
  static constexpr size_t kMostOps = 250'000;

  // A stretch within an op that is no part of it: planning, or one replay. So a trace shows what the step
  // would have done by itself, whichever plan it followed.
  struct Pause {
    bool is_replay = false;
    timing::Mark began{}, ended{};
    std::optional<timing::Mark> resumed{};  // if it waited for copies first
    Timeline::Work work{};                  // without the times
    Bytes uncertainty = 0;
    Bytes recomputed = 0;
  };

  struct Entry {
    Op op;
    OpKind kind = OpKind::kUse;
    uint64_t signature = 0;
    uint64_t pattern = 0;
    uint64_t calls_key = 0;  // 0 unless calls were being written down
    Bytes saved_so_far = 0;
    ByKind resident_by_kind{};
    ByKind other_by_kind{};  // what is known of op.other_bytes, at the op's start or end
    Bytes resident = 0;
    Bytes alive = 0;
    Bytes in_use = 0;
    Bytes uncertainty = 0;   // by how much op.other_bytes may be too high
    double indivisible = 1;  // the share of its growth that the op would have under any budget
    Bytes new_state = 0;     // the part of its growth that is optimizer state, which is made only once
    timing::Mark called{};
    std::optional<timing::Mark> resumed{};  // if the call waited
    std::vector<std::shared_ptr<Copy>> copies{};
    std::vector<Pause> pauses{};

    bool has_calls_of(const Entry& other) const {
      return calls_key == other.calls_key || !calls_key || !other.calls_key;
    }
    Bytes growth() const { return op.other_bytes - op.other_at_start; }
    Bytes least_needed() const {
      const auto sure_growth = static_cast<double>(std::max<Bytes>(growth() - uncertainty - new_state, 0));
      return in_use + op.other_at_start + static_cast<Bytes>(sure_growth * indivisible);
    }
  };

  void add_buffer(Id id, Bytes bytes);
  void remove_buffer(Id id);
  bool is_inherited(Id id) const { return numbers.count(id) && numbers.at(id) < inherited; }
  // A hash of the next op and all before it.
  uint64_t signature_of(const std::vector<Use>& uses) const;
  // The same without the buffers and their sizes, so that batches of different lengths share it.
  uint64_t pattern_of(const std::vector<Use>& uses, OpKind kind) const;
  // From here to the end the step only waits for copies.
  void begin_leaving(cuda::Queue queue) { leaving_.emplace().set(queue); }
  void finish(cuda::Queue queue) { ended_.set(queue); }
  Peaks peaks() const;
  bool has_calls() const { return calls || earlier || (measured_ && measured_->calls); }
  // Waits for the step's work and copies.
  const Measured& measure();

  std::vector<Entry> entries;
  std::vector<Id> ids;                  // the buffers, by number
  std::unordered_map<Id, int> numbers;  // while the step runs: of those that are alive
  // Both are given up once it has been measured. An earlier run of the same step lends its calls, or if this
  // run has its own, the times that were shorter.
  std::shared_ptr<CallLog> calls;
  std::shared_ptr<Recording> earlier;
  bool op_is_open = false;
  int inherited = 0;   // buffers that the step inherits
  Bytes baseline = 0;  // other bytes at the start
  Bytes saved_so_far = 0;
  bool complete = true;
  // Backward makes gradients as it goes. Where nothing counts them, filling the budget early raises the real
  // peak.
  bool has_uncounted_growth = false;

 private:
  struct Life {
    Bytes bytes;
    size_t ended_before = SIZE_MAX;
  };

  double measure_pauses(const Entry& entry, double start_ms, Timeline& timeline) const;
  void measure_calls(Measured& result);

  std::vector<Life> lives_;
  std::optional<timing::Mark> leaving_;
  timing::Mark ended_;
  std::optional<Measured> measured_;
};

}  // namespace stepkit::swap
