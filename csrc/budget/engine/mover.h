// Decides which buffers to copy, evict and fetch: by the plan where there is one, else by age.
#pragma once

#include "budget/engine/meter.h"
#include "budget/engine/plan_follower.h"
#include "budget/engine/uses.h"

namespace stepkit::budget {

// A `reserve` is room that must stay free for what the program will allocate next.
class Mover {
 public:
  Mover(Client& client, Store& store, UseTracker& uses, const Meter& meter, Bytes most_prefetched)
      : client_(client), store_(store), uses_(uses), meter_(meter), most_prefetched_(most_prefetched) {}

  void discard_planned();
  void start_planned_copies();
  void prefetch_planned(Bytes reserve);
  void move_without_plan(OpKind kind, Bytes reserve);
  // Returns false if the room cannot be had.
  bool make_room(Bytes bytes);
  void fetch_now(Buffer& buffer, bool can_evict);
  // Does nothing if the host has no room, or the program has taken hold of the buffer.
  void evict(Buffer& buffer);

  PlanFollower follower;
  bool pressured = false;  // this step has had to make room

 private:
  bool release_planned(Bytes bytes);
  bool may_prefetch(const Buffer& buffer) const;

  Client& client_;
  Store& store_;
  UseTracker& uses_;
  const Meter& meter_;
  Bytes most_prefetched_;
};

}  // namespace stepkit::budget
