// How long a GPU's ops will take in followed steps. That is more than the GPU's busy time, and less than in a
// recorded step, whose host is slow. A plan made from the recorded times would schedule more copies during
// the forward pass than a followed step has time for.
#pragma once

#include "budget/engine/recording.h"
#include "budget/planner/planner.h"

namespace stepkit::budget {

// The latest few steps of one kind that were followed to their end.
class FollowedRuns {
 public:
  void add(const std::shared_ptr<const Forecast>& forecast, std::shared_ptr<Recording> run);
  // Removes from a recorded run's trace the part of its waits for the host, `waits_ms`, that followed runs do
  // not have. `runs` is how often this kind of step has run. Waits for the GPU.
  void set_pace(Trace& trace, const std::vector<double>& waits_ms, int64_t runs) const;

 private:
  std::shared_ptr<const Forecast> forecast_;  // the plan that `runs_` followed
  std::vector<std::shared_ptr<Recording>> runs_;
};

}  // namespace stepkit::budget
