// Divides each step, with nothing left over, into phases and the gaps between them.
#pragma once

#include "timing/recorder.h"

namespace stepkit::timing {

// Not thread-safe: threads take turns.
class Phases {
 public:
  explicit Phases(Recorder& recorder) : recorder_(recorder) {}

  // Time passes for the step only between these two.
  void resume(const StampRef& at);
  void pause(const StampRef& at);
  // Also steps the recorder.
  void step(const StampRef& at);
  bool step_is_empty() const { return last_phase_.empty(); }
  const std::string& last_phase() const { return last_phase_; }

  // A phase that begins inside another of its thread pauses that one.
  // With `paused`, it is that one which goes on.
  CallRef begin(const std::string& name, const StampRef& at, const CallRef& paused = nullptr);
  void end(const CallRef& phase, const StampRef& at, bool for_good = true);
  // A row beside the phases, for a part that its caller cuts out of one.
  CallRef open_part(const std::string& name, int thread, const StampRef& at);

 private:
  struct Open {
    std::string name;
    CallRef call;
  };
  CallRef innermost(int thread) const;
  void end_gap(const std::string& name, const StampRef& at);

  Recorder& recorder_;
  bool running_ = false;
  CallRef step_;
  std::vector<Open> open_;
  StampRef idle_since_;
  std::string last_phase_;  // in this step
};

}  // namespace stepkit::timing
