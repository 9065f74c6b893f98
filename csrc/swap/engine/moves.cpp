// The engine's decisions to move buffers: by the plan where there is one, else by age.
#include <algorithm>

#include "core/errors.h"
#include "swap/engine/engine.h"

namespace stepkit::swap {

Bytes Engine::in_use_bytes() const {
  Bytes total = 0;
  for (const Buffer* buffer : in_use_) total += buffer->bytes;
  return total;
}

// What the program will allocate before it calls again.
Bytes Engine::headroom(size_t op) const {
  if (!usage_) return 0;
  // Half of the plan's margin is left for noise to eat, without forcing anything out on demand.
  if (const std::shared_ptr<Play>& play = advice_.play()) {
    return play->recording->entries[op].growth() + (play->fits ? 0 : margin_of(limits_.budget) / 2);
  }
  return pressured_ || playbook_.empty() ? std::min(most_growth_, limits_.budget / 4) : 0;
}

void Engine::start_advised_copies() {
  while (const std::optional<Id> id = advice_.next(Action::kCopyOut)) {
    advice_.drop(Action::kCopyOut, *id);
    Buffer* buffer = store_.find(*id);
    if (buffer && buffer->resident && !buffer->being_written) store_.copy_out(*buffer);
  }
}

// A release waits for its copy, so it is put off until its room is wanted.
bool Engine::release_advised(Bytes bytes) {
  while (!has_room(bytes)) {
    const std::optional<Id> id = advice_.next(Action::kRelease);
    if (!id) return false;
    advice_.drop(Action::kRelease, *id);
    Buffer* buffer = store_.find(*id);
    if (buffer && buffer->resident && !buffer->in_use && store_.copy_out(*buffer)) store_.release(*buffer);
  }
  return true;
}

bool Engine::make_room(Bytes bytes) {
  if (release_advised(bytes)) return true;
  for (auto next = store_.idle().begin(); next != store_.idle().end() && !has_room(bytes);) {
    Buffer& oldest = store_.at((next++)->second);
    pressured_ = true;
    if (store_.copy_out(oldest)) store_.release(oldest);
  }
  return has_room(bytes);
}

void Engine::demand_room(Bytes bytes) {
  if (closed_ || make_room(bytes) || !strict_) return;
  const Bytes everything = store_.resident_bytes() + store_.absent_bytes() + other_;
  refuse(std::max(limits_.budget + 1, everything - host_budget_),
         concat("while host_budget holds only ", size_text(host_budget_)));
}

void Engine::prefetch_advised(Bytes reserve) {
  while (const std::optional<Id> id = advice_.next(Action::kCopyIn)) {
    Buffer* buffer = store_.find(*id);
    if (buffer && !buffer->resident && !buffer->on_host.empty()) {
      if (!may_prefetch(*buffer) || !release_advised(buffer->bytes + reserve)) return;
      store_.fetch(*buffer);
    }
    advice_.drop(Action::kCopyIn, *id);
  }
}

// What the current op is about to use is not ahead of its use.
bool Engine::may_prefetch(const Buffer& buffer) const {
  Bytes ahead = store_.ahead_bytes() + buffer.bytes;
  for (const Buffer* used : in_use_) ahead -= used->ahead ? used->bytes : 0;
  return ahead <= limits_.prefetch;
}

// With no plan, copies still overlap with the work: the next victims are written early, and what was saved
// last is fetched first.
void Engine::guess(Occasion occasion, Bytes reserve) {
  const Bytes window = limits_.budget / 8;
  if (occasion == Occasion::kSave && pressured_) {
    Bytes coming = limits_.budget - store_.resident_bytes() - other_ - reserve;
    for (auto next = store_.idle().begin(); next != store_.idle().end() && coming < window; ++next) {
      Buffer& victim = store_.at(next->second);
      if (!store_.copy_out(victim)) return;
      coming += victim.bytes;
    }
  }
  while (occasion == Occasion::kRestore && !store_.absent().empty() && store_.ahead_bytes() < 2 * window) {
    Buffer& latest = store_.at(store_.absent().rbegin()->second);
    // See Recording::hides_memory.
    if (!usage_ && store_.resident_bytes() - in_use_bytes() >= 2 * window) return;
    if (!may_prefetch(latest) || !has_room(latest.bytes + reserve)) return;
    store_.fetch(latest);
  }
}

}  // namespace stepkit::swap
