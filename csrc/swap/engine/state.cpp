// The engine's care of state: buffers, such as weights, that the program can reach at any time.
//
// While a copy of one is under way or being trusted, a write to it would be lost. Marks catch the writes that
// a framework knows of. For the others, nothing is left under way when the program's own code is to run.
#include <algorithm>

#include "core/errors.h"
#include "swap/engine/engine.h"

namespace stepkit::swap {

void Engine::add_state(Id buffer, Bytes bytes, Bytes skew, Address on_host) {
  store_.switch_to(client_.current_stream());
  const Buffer* added = store_.add_state(buffer, bytes, skew, on_host);
  if (!added) {
    throw BudgetError(
        concat("a model from the CPU has to fit in the host's copies whole at first, but ", host_shortage()),
        limits_.budget + 1);
  }
  admitted_.insert(buffer);
  number(*added);
}

void Engine::note_growth(Bytes bytes) {
  if (!op_is_open_ || usage_ || !recording_->complete) return;
  Op& op = recording_->entries.back().op;
  op.other_bytes = std::max(op.other_bytes, bytes);
}

// The program may have taken a view of an idle one.
bool Engine::can_leave(Buffer& buffer) {
  if (!buffer.is_state || buffer.at_home || !client_.is_held(buffer.id)) return true;
  begin_uses({{buffer.id, true}});
  store_.distrust(buffer);
  return false;
}

void Engine::evict(Buffer& buffer) {
  if (can_leave(buffer) && store_.copy_out(buffer)) store_.release(buffer);
}

void Engine::settle() {
  store_.switch_to(client_.current_stream());
  unpin();
  try {
    let_go();
    for (const Id id : store_.take_unsettled()) {
      Buffer& buffer = store_.at(id);
      if (buffer.resident && buffer.at_home) {
        if (store_.can_arrive(buffer) && buffer.resident) store_.await(buffer);
      } else if (buffer.resident && buffer.has_host_copy() && !buffer.only_read && !buffer.in_use) {
        evict(buffer);
      }
      if (!buffer.only_read) store_.distrust(buffer);
    }
  } catch (...) {
    distrust_state();
    throw;
  }
}

void Engine::prepare_views(const std::vector<Use>& uses) {
  store_.switch_to(client_.current_stream());
  let_go();
  for (const Use& use : uses) {
    Buffer& buffer = store_.at(use.buffer);
    const bool may_have_to_leave = advice_.play() ? !advice_.keeps(buffer.id) : pressured_ || !in_step();
    if (may_have_to_leave && buffer.resident && !buffer.in_use) evict(buffer);
  }
}

void Engine::distrust_state() {
  for (const Id id : store_.state()) store_.distrust(store_.at(id));
}

// Between steps the program may keep views, as a state_dict has, and those would hold on the device what the
// next step must move. And a copy on the host cannot be trusted past the step, so one that is good now saves
// writing it again.
void Engine::send_state_home() {
  const Play* play = advice_.play().get();
  const auto is_used = [&](Id id) {
    return numbers_.count(id) && numbers_.at(id) < recording_->inherited && store_.at(id).used_in_step;
  };
  const std::set<Id>& state = store_.state();
  const bool overflows =
      std::any_of(state.begin(), state.end(), [&](Id id) { return is_used(id) && !store_.at(id).resident; });
  for (const Id id : state) {
    Buffer& buffer = store_.at(id);
    if (!buffer.resident || buffer.in_use) continue;
    const bool comes_and_goes = play ? advice_.ever_releases(id) : pressured_;
    if (comes_and_goes && (buffer.has_host_copy() || (overflows && is_used(id)))) evict(buffer);
  }
  // An optimizer's state is used where it lies, so nothing else would bring back what the plan has room for.
  for (const Id id : state) {
    Buffer& buffer = store_.at(id);
    if (!play || buffer.resident || buffer.used_in_step || !advice_.keeps(id)) continue;
    if (has_room(buffer.bytes) && store_.can_arrive(buffer) && store_.fetch(buffer, true))
      store_.await(buffer);
  }
}

}  // namespace stepkit::swap
