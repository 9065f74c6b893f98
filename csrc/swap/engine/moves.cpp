// The engine's decisions to move buffers: by the plan where there is one, else by age.
#include <algorithm>

#include "core/errors.h"
#include "swap/engine/engine.h"

namespace stepkit::swap {

// What the program will allocate before it calls again.
Bytes Engine::headroom(size_t op, uint64_t signature) const {
  if (!usage_) return 0;
  if (ran_out_) return limits_.budget;
  // Half of the plan's margin is left for noise to eat, without forcing anything out on demand.
  if (const std::shared_ptr<Play>& play = advice_.play()) {
    const Bytes growth = std::max(play->growth[op], playbook_.growth_at(op, signature, recording_->baseline));
    return growth + (play->fits ? 0 : margin_of(limits_.budget) / 2);
  }
  // A new kind of step that fits must move nothing, so it risks the budget, but not the device's whole
  // memory. Before any step is known, half of what is free is a guess at that risk.
  const Bytes capacity = usage_->capacity, known = std::max(most_growth_, playbook_.usual_growth());
  const Bytes feared = playbook_.empty() ? std::max(known, (capacity - other_) / 2) : known;
  return std::max(pressured_ || playbook_.empty() ? known : 0, feared - (capacity - limits_.budget));
}

void Engine::start_advised_copies() {
  while (const std::optional<Id> id = advice_.next(Action::kCopyOut)) {
    advice_.drop(Action::kCopyOut, *id);
    Buffer* buffer = store_.find(*id);
    if (buffer && buffer->resident && !buffer->being_written && can_leave(*buffer)) store_.copy_out(*buffer);
  }
}

// A release waits for its copy, so it is put off until its room is wanted.
bool Engine::release_advised(Bytes bytes) {
  while (!has_room(bytes)) {
    const std::optional<Id> id = advice_.next(Action::kRelease);
    if (!id) return false;
    advice_.drop(Action::kRelease, *id);
    pressured_ = true;
    Buffer* buffer = store_.find(*id);
    if (buffer && buffer->resident && !buffer->in_use) evict(*buffer);
  }
  return true;
}

bool Engine::make_room(Bytes bytes) {
  if (release_advised(bytes)) return true;
  for (auto next = store_.idle().begin(); next != store_.idle().end() && !has_room(bytes);) {
    Buffer& oldest = store_.at((next++)->second);
    pressured_ = true;
    evict(oldest);
  }
  return has_room(bytes);
}

void Engine::demand_room(Bytes bytes, const std::vector<Use>& uses) {
  if (closed_ || make_room(bytes) || !strict_) return;
  let_go_of_all_but(uses);
  if (make_room(bytes)) return;
  require_fit(uses);
  const Bytes everything = store_.resident_bytes() + store_.absent_bytes() + other_;
  throw refusal(std::max(limits_.budget + 1, everything - host_budget_),
                concat("while host_budget holds only ", size_text(host_budget_)));
}

// A fragmented allocator can fail within the budget. Then more makes way, for as long as there is any.
void Engine::demand(Buffer& buffer, const std::vector<Use>& uses) {
  demand_room(buffer.bytes, uses);
  for (bool can_evict = !closed_; !store_.fetch(buffer, can_evict &= !store_.idle().empty());) {
    Buffer& oldest = store_.at(store_.idle().begin()->second);
    evict(oldest);
    can_evict = !oldest.resident || oldest.in_use;
  }
}

void Engine::prefetch_advised(Bytes reserve) {
  while (const std::optional<Id> id = advice_.next(Action::kCopyIn)) {
    Buffer* buffer = store_.find(*id);
    if (buffer && !buffer->resident && !buffer->on_host.empty() &&
        (!buffer->is_state || store_.can_arrive(*buffer))) {
      if (!may_prefetch(*buffer) || !release_advised(buffer->bytes + reserve)) return;
      if (!store_.fetch(*buffer, true)) return;
    }
    advice_.drop(Action::kCopyIn, *id);
  }
}

// What the current op is about to use is not ahead of its use.
bool Engine::may_prefetch(const Buffer& buffer) const {
  Bytes ahead = store_.ahead_bytes() + buffer.bytes;
  for (const Watchlist::Item& used : in_use_.close()) ahead -= store_.at(used.id).ahead ? used.bytes : 0;
  return ahead <= limits_.prefetch;
}

// With no plan, copies still overlap with the work: the next victims are written early, and what was saved
// last is fetched first.
void Engine::guess(Occasion occasion, Bytes reserve) {
  const Bytes window = limits_.budget / 8;
  if (occasion == Occasion::kSave && pressured_) {
    Bytes coming = limits_.budget - store_.resident_bytes() - other_ - reserve;
    for (auto next = store_.idle().begin(); next != store_.idle().end() && coming < window;) {
      Buffer& victim = store_.at((next++)->second);
      if (!can_leave(victim)) continue;
      if (!store_.copy_out(victim)) return;
      coming += victim.bytes;
    }
  }
  while (occasion == Occasion::kRestore && !store_.absent().empty() && store_.ahead_bytes() < 2 * window) {
    Buffer& latest = store_.at(store_.absent().rbegin()->second);
    // See Recording::hides_memory.
    if (!usage_ && store_.resident_bytes() - store_.in_use_bytes() >= 2 * window) return;
    if (!may_prefetch(latest) || !has_room(latest.bytes + reserve)) return;
    if (!store_.fetch(latest, true)) return;
  }
}

}  // namespace stepkit::swap
