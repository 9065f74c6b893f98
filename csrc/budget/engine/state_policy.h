// When state moves, apart from making room. State is buffers, such as weights, that the program can reach at
// any time.
#pragma once

#include "budget/engine/mover.h"

namespace stepkit::budget {

class StatePolicy {
 public:
  StatePolicy(Client& client, Store& store, UseTracker& uses, const Meter& meter, Mover& mover)
      : client_(client), store_(store), uses_(uses), meter_(meter), mover_(mover) {}

  // Whether a use of state may bring it to the device. If not, the program works on its host copy.
  bool may_fetch(const Buffer& buffer) {
    return in_step_ && (buffer.resident || !client_.is_held(buffer.id, true));
  }

  void unlock() {
    uses_.locked.clear();
    uses_.end_finished();
  }

  // Evicts state that the program is about to take hold of, unless the step is likely to have room for it.
  // Gradients pile up as the step goes on, so without a plan they are evicted even if there is room now.
  void prepare_for_holders(const std::vector<Use>& uses) {
    store_.use_current_stream();
    uses_.end_finished();
    const PlanFollower& follower = mover_.follower;
    for (const Use& use : uses) {
      Buffer& buffer = store_.at(use.buffer);
      const bool has_room = follower.plan() ? follower.plan()->fits || follower.keeps(buffer.id)
                                            : in_step_ && !mover_.pressured && buffer.kind != kGradients;
      if (!has_room && buffer.resident && !buffer.in_use) mover_.evict(buffer);
    }
  }

  // Outside a step, evicts the given state, except for buffers that the program holds.
  void evict(const std::vector<Id>& state) {
    store_.use_current_stream();
    store_.remap_after_fork();
    uses_.end_all_finished_but({});
    for (const Id id : state) {
      if (Buffer& buffer = store_.at(id); buffer.resident && !buffer.in_use) mover_.evict(buffer);
    }
    store_.take_copies();
  }

  void begin_step() {
    for (const Id id : store_.state()) store_.at(id).used_in_step = false;
    in_step_ = true;
  }

  // Call before `end_step`, if the step succeeded. State that is swapped during a step is left on the host
  // when the step ends. Otherwise views that the program keeps between steps, as a state_dict has, would keep
  // state on the device that the next step must evict.
  void place_for_next_step(const Recording& recording) {
    unlock();
    const PlanFollower& follower = mover_.follower;
    const auto is_used = [&](Id id) { return recording.is_inherited(id) && store_.at(id).used_in_step; };
    const std::set<Id>& state = store_.state();
    const bool overflows = std::any_of(state.begin(), state.end(),
                                       [&](Id id) { return is_used(id) && !store_.at(id).resident; });
    for (const Id id : state) {
      Buffer& buffer = store_.at(id);
      if (!buffer.resident || buffer.in_use) continue;
      const bool is_swapped = follower.plan() ? follower.ever_releases(id) : mover_.pressured;
      if (is_swapped && (buffer.has_host_copy() || (overflows && is_used(id)))) mover_.evict(buffer);
    }
    // An update fetches nothing, so only this brings back optimizer state that the plan has room for.
    for (const Id id : state) {
      Buffer& buffer = store_.at(id);
      if (!follower.plan() || buffer.resident || buffer.used_in_step || !follower.keeps(id)) continue;
      if (meter_.has_room(buffer.bytes) && may_fetch(buffer)) store_.fetch(buffer, true);
    }
  }

  // Between steps the program is free to write to weights, so none stays staged.
  void end_step() {
    for (const Id id : store_.state()) {
      if (store_.at(id).is_staged) store_.evict(store_.at(id));
    }
    in_step_ = false;
    uses_.locked.clear();
  }

 private:
  Client& client_;
  Store& store_;
  UseTracker& uses_;
  const Meter& meter_;
  Mover& mover_;
  bool in_step_ = false;
};

}  // namespace stepkit::budget
