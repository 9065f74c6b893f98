// Chooses the gaps that buffers spend off the device.
#pragma once

#include "budget/planner/slack.h"

namespace stepkit::budget {

enum class Victims { kNeededLast, kIdleFirst, kConstantFirst };

// Ranks the gaps; the highest is evicted first.
Table<double> rank_victims(const Problem& problem, Victims order);

// A choice of gaps, with the slack that it leaves when each buffer is absent for as long as it can be.
class Selection {
 public:
  // Each end of a gap is shortened by `margin` times the duration of the copy there.
  Selection(const Problem& problem, Choice choice, double margin = 0);

  const Choice& choice() const { return choice_; }
  Slack& slack() { return slack_; }

  void set(int gap, bool chosen);
  // Chooses more gaps wherever the slack is negative, and returns them. With no margin they always suffice.
  std::vector<int> cover(const Table<double>& ranks);
  // Drops, in order, those of `gaps` that are not needed. A head and its tail are dropped together.
  void prune(const std::vector<int>& gaps);
  // Keeps a buffer resident across the wrap where there is room, if its copy would stall the step.
  void trim_at_wrap();

 private:
  struct Span {
    int from, until;
  };

  Table<Bytes> initial_slack() const;
  bool can_drop(int gap) const;

  const Problem& problem_;
  Choice choice_;
  Table<Span> spans_;
  Slack slack_;
};

}  // namespace stepkit::budget
