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
    return growth + (play->fits ? 0 : margin_of(ceiling_.bytes()) / 2);
  }
  // A new kind of step that fits must move nothing, so it risks the budget, but not the device's whole
  // memory. Before any step is known, half of what is free is a guess at that risk.
  const Bytes capacity = usage_->capacity, known = std::max(most_growth_, playbook_.usual_growth());
  const Bytes feared = playbook_.empty() ? std::max(known, (capacity - other_) / 2) : known;
  return std::max(pressured_ || playbook_.empty() ? known : 0, feared - (capacity - ceiling_.bytes()));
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
  const IdleQueue::Sizes& idle = store_.idle().all();
  for (auto next = idle.begin(); next != idle.end() && !has_room(bytes);) {
    Buffer& oldest = store_.at((next++)->first.second);
    pressured_ = true;
    evict(oldest);
  }
  return has_room(bytes);
}

void Engine::demand_room(Bytes bytes, const std::vector<Use>& uses) {
  const auto fits_budget = [&] { return make_room(bytes) || level() + bytes <= limits_.budget; };
  if (closed_ || fits_budget() || !strict_) return;
  let_go_of_all_but(uses);
  if (fits_budget()) return;
  require_fit(uses);
  const HostMemory& host = store_.host();
  const Bytes most_on_host = host.budget() < kUnlimited ? host.budget() : host.capacity();
  throw refusal(std::max(limits_.budget + 1, level() + store_.absent_bytes() - most_on_host),
                "while " + host_shortage());
}

// A fragmented allocator can fail within the budget. Then more makes way, for as long as there is any.
void Engine::demand(Buffer& buffer, const std::vector<Use>& uses) {
  demand_room(buffer.bytes, uses);
  for (bool can_evict = !closed_; !store_.fetch(buffer, can_evict &= !store_.idle().all().empty());) {
    Buffer& oldest = store_.at(store_.idle().all().begin()->first.second);
    evict(oldest);
    can_evict = !oldest.resident || oldest.in_use;
  }
}

void Engine::prefetch_advised(Bytes reserve) {
  while (const std::optional<Id> id = advice_.next(Action::kCopyIn)) {
    Buffer* buffer = store_.find(*id);
    if (buffer && !buffer->resident && buffer->has_host_copy() &&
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
  if (ahead <= limits_.prefetch) return true;
  for (const Watchlist::Item& used : in_use_.close()) ahead -= store_.at(used.id).ahead ? used.bytes : 0;
  return ahead <= limits_.prefetch;
}

// With no plan, copies still overlap with the work: the next victims are written early, and what was saved
// last is fetched first.
void Engine::guess(Occasion occasion, Bytes reserve) {
  const Bytes window = ceiling_.bytes() / 8;
  IdleQueue& idle = store_.idle();
  while (occasion == Occasion::kSave && pressured_ && !has_room(reserve + window - idle.head_bytes())) {
    const std::optional<Id> id = idle.next_after_head();
    if (!id) return;
    Buffer& victim = store_.at(*id);
    if (!can_leave(victim)) continue;
    if (!store_.copy_out(victim)) return;
    idle.extend_head();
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
