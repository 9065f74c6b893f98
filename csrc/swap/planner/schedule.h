// When to move the chosen buffers.
#pragma once

#include "swap/planner/selection.h"

namespace stepkit::swap {

struct Pace {
  // Start a copy only when its link would otherwise fall idle, so that a more urgent one can still go first.
  bool just_in_time = false;
  // Hold up the ops for a release that lets a prefetch start.
  bool impatient = false;
};

struct Schedule {
  Plan plan;
  double ms;  // infinite if the choice breaks the prefetch limit
  double copying_ms;
};

// `selection` has no margin and covers every excess. It is used up.
Schedule schedule(const Problem& problem, Selection selection, Pace pace);

}  // namespace stepkit::swap
