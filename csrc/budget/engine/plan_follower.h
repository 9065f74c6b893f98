#pragma once

#include <deque>
#include <set>
#include <unordered_map>

#include "budget/engine/plan_cache.h"

namespace stepkit::budget {

// Turns a plan's actions into pending moves of live buffers. A move stays pending until it is made, the
// buffer is used or a later action cancels it. So the engine can delay or skip a move, and keep its place in
// the plan. Holding and recomputing are the front end's work, so those actions become no moves.
class PlanFollower {
 public:
  using Kind = Action::Kind;

  // Takes the actions up to `op`.
  void follow(std::shared_ptr<CachedPlan> cached, int op, const Recording& step, const Store& store);
  // A buffer that is held for replays has come under the budget.
  void note_replay_input(Id buffer, const Recording& step);
  void clear() { *this = {}; }

  const std::shared_ptr<CachedPlan>& plan() const { return cached_; }
  // Whether the last `follow` changed to another plan.
  bool is_new() const { return is_new_; }
  // The oldest pending move of a kind.
  std::optional<Id> next(Kind kind);
  void drop(Kind kind, Id buffer) { pending_[kind].erase(buffer); }
  // Cancels the moves that a use of the buffer makes pointless.
  void drop(Id buffer) {
    for (const Kind kind : {Action::kRelease, Action::kCopyIn, Action::kDiscard}) drop(kind, buffer);
  }
  void add_pending(Kind kind, Id buffer);
  // What the plan does with state that existed before the step.
  bool ever_releases(Id buffer) const { return released_.count(buffer); }
  bool keeps(Id buffer) const { return kept_.count(buffer); }

 private:
  void begin(const Recording& step, const std::set<Id>& state);
  std::optional<Id> find(int buffer, const Recording& step) const;

  static constexpr size_t kMoves = Action::kDiscard + 1;
  std::shared_ptr<CachedPlan> cached_;
  bool is_new_ = false;
  size_t cursor_ = 0;
  std::unordered_map<Id, size_t>
      pending_[kMoves];  // by kind: the serial number of each buffer's pending move
  std::deque<std::pair<Id, size_t>> queues_[kMoves];
  size_t serial_ = 0;
  // The plan's temporaries whose copies out are due, but which the program has not let go of yet. Each is
  // copied once it is free: a copy begun at its release would queue behind others and stall the step.
  std::set<int> late_copies_;
  std::set<Id> released_;
  std::set<Id> kept_;  // resident throughout
};

}  // namespace stepkit::budget
