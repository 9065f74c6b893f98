// Predicts a step from recorded ones that differ from it only in their sizes, as batches of other lengths do.
#pragma once

#include "budget/engine/recording.h"

namespace stepkit::budget {

struct ScaledStep {
  Recording* nearest;
  Trace trace;
  std::vector<Bytes> growth, saved_so_far;  // by op
  Bytes peak = 0;                           // with nothing moved
};

// For a step that began with `baseline` other bytes, and has saved `saved_so_far` bytes by `op`. `known` is
// not empty, and has the latest first.
ScaledStep scale_step(const std::vector<Recording*>& known, size_t op, Bytes saved_so_far, Bytes baseline);

}  // namespace stepkit::budget
