// When to move the chosen buffers.
#pragma once

#include <limits>

#include "budget/planner/selection.h"

namespace stepkit::budget {

struct Pace {
  // Start a copy only when its link would otherwise fall idle, so that a more urgent one can still go first.
  bool just_in_time = false;
  // Stall the ops for a release that lets a prefetch start.
  bool may_stall = false;
};

inline constexpr double kForever = std::numeric_limits<double>::infinity();

struct Schedule {
  Plan plan;
  double ms = kForever;  // remains kForever if the choice breaks the prefetch limit
  double copying_ms = 0;
};

// `selection` must have no margin and cover every excess.
Schedule schedule(const Problem& problem, Selection selection, Pace pace);

}  // namespace stepkit::budget
