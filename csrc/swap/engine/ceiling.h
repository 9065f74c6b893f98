#pragma once

#include <algorithm>

#include "swap/engine/playbook.h"

namespace stepkit::swap {

// How much of the device the engine fills: the budget, or less where the device cannot give that much.
// Other processes and fragmentation both take a share. Only the budget is ever a reason to refuse a step.
class Ceiling {
 public:
  explicit Ceiling(Bytes budget) : budget_(budget), offered_(budget), learned_(budget) {}

  Bytes bytes() const { return std::min(offered_, learned_); }

  // `capacity` is what the allocator says it could hand out. That wavers, and each change costs new plans.
  void begin_step(Bytes capacity) {
    const Bytes usable = capacity >= budget_ ? budget_ : capacity - margin_of(capacity);
    if (capacity < offered_ || usable == budget_ || usable > offered_ + offered_ / 16) offered_ = usable;
    reached_ = 0;
  }

  // The device has certainly given this much.
  void note_level(Bytes level) {
    most_reached_ = std::max(most_reached_, reached_ = std::max(reached_, level));
  }

  // A failure far below the ceiling may be the fault of one huge request, and then says nothing of the
  // device; unless the step had run before, and no step has ever been given more.
  void note_out_of_memory(bool had_plan) {
    const bool is_near = reached_ >= bytes() - bytes() / 4;
    if (reached_ <= bytes() && (is_near || (had_plan && reached_ == most_reached_)))
      learned_ = std::min(reached_, bytes() - bytes() / 32);
  }

 private:
  Bytes budget_;
  Bytes offered_;
  Bytes learned_;
  Bytes reached_ = 0;  // in this step
  Bytes most_reached_ = 0;
};

}  // namespace stepkit::swap
