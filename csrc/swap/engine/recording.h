// What one step did.
#pragma once

#include "swap/engine/client.h"

namespace stepkit::swap {

// Why the engine was called. Autograd restores in the reverse order of saving.
// An update is never refused, since it must not stop halfway, and leaves no copy of state under way.
enum class Occasion { kSave, kRestore, kUse, kUpdate };

// Bytes and milliseconds copied so far, each way.
struct Traffic {
  double bytes[2] = {0, 0};
  double ms[2] = {0, 0};
};

struct Measured {
  Trace trace;
  Timeline timeline;
  Traffic traffic;
  double forward_ms;
};

// An op lasts from one call of the engine to the next. Buffers are numbered as in the trace: first those that
// the step found, then the others as they came.
class Recording {
 public:
  // Past this the step is still run, but no more is written down.
  static constexpr size_t kMostOps = 250'000;

  struct Entry {
    Op op;
    Occasion occasion = Occasion::kUse;
    uint64_t signature = 0;  // of this op and all before it
    Bytes resident = 0;
    Bytes alive = 0;
    Bytes in_use = 0;
    Bytes other_at_start = 0;  // op.other_bytes is the most
    Bytes doubt = 0;           // by how much that may be too high
    timing::Mark called{};
    std::optional<timing::Mark> resumed{};  // if the call waited
    std::vector<std::shared_ptr<Copy>> copies{};

    Bytes growth() const { return op.other_bytes - other_at_start; }
  };

  int add_buffer(Bytes bytes);
  Bytes bytes_of(int buffer) const { return lives_[static_cast<size_t>(buffer)].bytes; }
  void remove_buffer(int buffer) { lives_[static_cast<size_t>(buffer)].ended_before = entries.size(); }
  // From here to the end the step only waits for copies.
  void begin_leaving(cuda::Queue queue) { leaving_.emplace().set(queue); }
  void finish(cuda::Queue queue);
  // Waits for the step's work and copies.
  const Measured& measure();

  std::vector<Entry> entries;
  int inherited = 0;   // buffers that the step found
  Bytes baseline = 0;  // other bytes at the start
  bool complete = true;
  // Backward makes gradients as it goes. Where nothing counts them, filling the budget early raises the real
  // peak.
  bool hides_memory = false;

 private:
  struct Life {
    Bytes bytes;
    size_t ended_before = SIZE_MAX;
  };

  std::vector<Life> lives_;
  std::optional<timing::Mark> leaving_;
  timing::Mark ended_;
  std::optional<Measured> measured_;
};

}  // namespace stepkit::swap
