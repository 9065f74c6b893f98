// Which gaps to use.
#pragma once

#include <vector>

#include "swap/planner/slack.h"

namespace stepkit::swap {

enum class Victims { kNeededLast, kIdleFirst, kConstantFirst };

// The gaps' ranks as victims, the best highest.
Table<double> rank_victims(const Problem& problem, Victims order);

// A choice of gaps, with the slack that it leaves when each buffer is absent for as long as it can be.
class Selection {
 public:
  // Counts each gap for its whole length, or with a `margin`, without that many times its copies' duration.
  Selection(const Problem& problem, Choice choice, double margin = 0);

  const Choice& choice() const { return choice_; }
  Slack& slack() { return slack_; }

  void set(int gap, bool chosen);
  // Adds gaps wherever there is an excess, and returns them. Without a margin it always finds enough.
  std::vector<int> cover(const Table<double>& ranks);
  // Drops those of `gaps`, in turn, that the others make needless. A head or tail takes its twin along.
  void prune(const std::vector<int>& gaps);
  // Keeps a buffer resident across the seam where there is room, if it would hold up the start or the end.
  void trim_at_seam();

 private:
  struct Span {
    int from;
    int until;
  };

  Table<Bytes> initial_slack() const;
  bool can_drop(int gap) const;

  const Problem& problem_;
  Choice choice_;
  Table<Span> spans_;
  Slack slack_;
};

}  // namespace stepkit::swap
