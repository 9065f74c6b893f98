// How long a GPU's ops will take in the steps that follow a plan. That lies between the time in which the GPU
// is busy, and the time that the slow host of a recorded step took. Plans that go by the latter hide more
// copies behind the forward pass than it has time for.
#pragma once

#include "budget/engine/recording.h"
#include "budget/planner/planner.h"

namespace stepkit::budget {

// The latest few steps of one kind that were followed to their end.
class FollowedRuns {
 public:
  void add(const std::shared_ptr<const Forecast>& forecast, std::shared_ptr<Recording> run);
  // Takes out of a recorded run's trace those of its `waits_ms` for the host that followed runs do not have.
  // `runs` is how often its kind of step has come. It waits for the GPU.
  void set_pace(Trace& trace, const std::vector<double>& waits_ms, int64_t runs) const;

 private:
  std::shared_ptr<const Forecast> forecast_;  // that they followed
  std::vector<std::shared_ptr<Recording>> runs_;
};

}  // namespace stepkit::budget
