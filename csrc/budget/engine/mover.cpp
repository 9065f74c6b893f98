#include "budget/engine/mover.h"

namespace stepkit::budget {

// The program can take hold of idle state at any time. The buffer is then in use again.
void Mover::evict(Buffer& buffer) {
  if (store_.host().budget() == 0) return;
  const bool is_held = buffer.is_state && !buffer.is_staged && client_.is_held(buffer.id, true);
  is_held ? uses_.begin({{buffer.id, false}}) : store_.evict(buffer);
}

// Discards at once, since waiting would not make a discard cheaper. A buffer that is still in use stays
// pending, and one that the front end cannot recompute is swapped instead.
void Mover::discard_planned() {
  std::vector<Id> still_in_use;
  while (const std::optional<Id> id = follower.next(Action::kDiscard)) {
    follower.drop(Action::kDiscard, *id);
    Buffer* buffer = store_.find(*id);
    if (!buffer || !buffer->resident) continue;
    if (buffer->in_use) {
      still_in_use.push_back(*id);
    } else if (!store_.discard(*buffer)) {
      follower.add_pending(Action::kRelease, *id);
    }
  }
  for (const Id id : still_in_use) follower.add_pending(Action::kDiscard, id);
}

void Mover::start_planned_copies() {
  while (const std::optional<Id> id = follower.next(Action::kCopyOut)) {
    follower.drop(Action::kCopyOut, *id);
    Buffer* buffer = store_.find(*id);
    if (buffer && buffer->resident && !buffer->being_written) store_.copy_out(*buffer);
  }
}

// A release waits for its copy, so it is put off until its room is wanted.
bool Mover::release_planned(Bytes bytes) {
  while (!meter_.has_room(bytes)) {
    const std::optional<Id> id = follower.next(Action::kRelease);
    if (!id) return false;
    follower.drop(Action::kRelease, *id);
    pressured = true;
    Buffer* buffer = store_.find(*id);
    if (buffer && buffer->resident && !buffer->in_use) evict(*buffer);
  }
  return true;
}

bool Mover::make_room(Bytes bytes) {
  if (release_planned(bytes)) return true;
  const IdleQueue::Sizes& idle = store_.idle().all();
  for (auto next = idle.begin(); next != idle.end() && !meter_.has_room(bytes);) {
    Buffer& oldest = store_.at((next++)->first.second);
    pressured = true;
    evict(oldest);
  }
  return meter_.has_room(bytes);
}

// A fragmented allocator can fail within the budget. Idle buffers are then evicted until the fetch succeeds.
void Mover::fetch_now(Buffer& buffer, bool can_evict) {
  while (!store_.fetch(buffer, can_evict &= !store_.idle().all().empty())) {
    Buffer& oldest = store_.at(store_.idle().all().begin()->first.second);
    evict(oldest);
    can_evict = !oldest.resident || oldest.in_use;
  }
}

void Mover::prefetch_planned(Bytes reserve) {
  while (const std::optional<Id> id = follower.next(Action::kCopyIn)) {
    Buffer* buffer = store_.find(*id);
    const bool is_on_host = buffer && !buffer->resident && buffer->has_host_copy();
    if (is_on_host && buffer->is_state && !store_.can_stage(*buffer)) {
      // A write to its host copy while it was being fetched would be missed, so it is fetched at its use.
      if (Tier* const tier = store_.host().tier()) tier->read_ahead(buffer->state_copy, buffer->bytes);
    } else if (is_on_host) {
      if (!may_prefetch(*buffer) || !release_planned(buffer->bytes + reserve)) return;
      if (!(buffer->is_state ? store_.stage(*buffer) : store_.fetch(*buffer, true))) return;
    }
    follower.drop(Action::kCopyIn, *id);
  }
}

// Checks the limit on prefetched bytes. Buffers that are in use do not count towards it.
bool Mover::may_prefetch(const Buffer& buffer) const {
  Bytes ahead = store_.prefetched_bytes() + buffer.bytes;
  if (ahead <= most_prefetched_) return true;
  for (const PollList::Item& used : uses_.in_use.largest())
    ahead -= store_.at(used.id).prefetched ? used.bytes : 0;
  return ahead <= most_prefetched_;
}

// With no plan, copies still overlap with the work: the next buffers to be evicted are copied early, and what
// was saved last is fetched first.
void Mover::move_without_plan(OpKind kind, Bytes reserve) {
  const Bytes window = lookahead_of(meter_.ceiling());
  IdleQueue& idle = store_.idle();
  while (kind == OpKind::kSave && pressured && !meter_.has_room(reserve + window - idle.head_bytes())) {
    const std::optional<Id> id = idle.next_after_head();
    if (!id) return;
    if (!store_.copy_out(store_.at(*id))) return;
    idle.extend_head();
  }
  while (kind == OpKind::kRestore && !store_.absent().empty() && store_.prefetched_bytes() < 2 * window) {
    Buffer& latest = store_.at(store_.absent().rbegin()->second);
    // See Recording::has_uncounted_growth.
    if (!meter_.usage() && store_.resident_bytes() - store_.in_use_bytes() >= 2 * window) return;
    if (!may_prefetch(latest) || !meter_.has_room(latest.bytes + reserve)) return;
    if (!store_.fetch(latest, true)) return;
  }
}

}  // namespace stepkit::budget
