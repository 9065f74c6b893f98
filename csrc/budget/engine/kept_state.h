// Hides state from the planner where the planner would misjudge it. To a trace all state is persistent, and
// unchanged unless an op writes it. That misleads in three ways:
//
// - Gradients that the step makes or frees would be counted in ops during which they do not exist.
// - A trainable weight seems to need no copy out and to be fetched ahead. But the update has changed it,
//   and a GPU waits for its fetch.
// - Optimizer state is in no op, so it seems to be as good on the host. But the update is slower there.
#pragma once

#include "budget/engine/recording.h"
#include "budget/planner/planner.h"

namespace stepkit::budget {

class KeptState {
 public:
  // Asks the client which weights are frozen. Those are left to the planner, which judges them rightly.
  KeptState(const Recording& run, Client& client);

  // Plans a trace of the run. If the plan may swap, state stays for as long as that leaves room to work in.
  Forecast plan(const Trace& trace, Limits limits, Link link) const;
  // The trace as a plan that may not swap sees it.
  Trace all_kept(Trace trace) const { return keep(trace, kUnlimited), trace; }

 private:
  std::vector<int> keep(Trace& trace, Bytes room) const;
  Bytes moved_bytes(const Trace& trace, const Plan& plan) const;

  const Recording& run_;
  std::vector<int> passing_, lasting_;  // state that the step makes or frees; other state, unless frozen
};

}  // namespace stepkit::budget
