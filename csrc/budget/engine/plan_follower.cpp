#include "budget/engine/plan_follower.h"

#include <algorithm>

namespace stepkit::budget {

void PlanFollower::begin(const Recording& step, const std::set<Id>& state) {
  const Plan& plan = cached_->forecast->plan;
  const std::vector<int>& resident = plan.resident_at_start;
  const int known = std::min(step.inherited, cached_->recording->inherited);
  for (const Action& action : plan.actions) {
    if (action.kind == Action::kRelease && action.buffer < known)
      released_.insert(step.ids[static_cast<size_t>(action.buffer)]);
  }
  std::vector<std::pair<int, Id>> wanted;
  for (int buffer = 0; buffer < step.inherited; ++buffer) {
    const Id id = step.ids[static_cast<size_t>(buffer)];
    if (!cached_->fits && !std::binary_search(resident.begin(), resident.end(), buffer)) {
      add_pending(Action::kCopyOut, id);
      add_pending(Action::kRelease, id);
    } else if (buffer < known && state.count(id)) {
      if (!ever_releases(id)) kept_.insert(id);
      if (const int first = cached_->uses[static_cast<size_t>(buffer)].first; first >= 0)
        wanted.emplace_back(first, id);
    }
  }
  // The last step left swapped state on the host, even where the plan starts with it resident.
  std::sort(wanted.begin(), wanted.end());
  for (const auto& [first, id] : wanted) add_pending(Action::kCopyIn, id);
}

void PlanFollower::follow(std::shared_ptr<CachedPlan> cached, int op, const Recording& step,
                          const Store& store) {
  const std::set<Id>& state = store.state();
  const bool is_new = cached != cached_;
  if (is_new) clear();
  is_new_ = is_new;
  if (!(cached_ = cached)) return;
  if (is_new) begin(step, state);
  const Plan& plan = cached->forecast->plan;
  for (; cursor_ < plan.actions.size() && plan.actions[cursor_].before_op <= op; ++cursor_) {
    const Action& action = plan.actions[cursor_];
    const std::optional<Id> id = action.kind == Action::kHold ? std::nullopt : find(action.buffer, step);
    const bool is_temporary = static_cast<size_t>(action.buffer) >= cached->recording->ids.size();
    if (is_temporary && action.kind == Action::kCopyOut && !(id && store.ids().count(*id)))
      late_copies_.insert(action.buffer);
    if (action.kind == Action::kCopyIn || action.kind == Action::kDiscard) late_copies_.erase(action.buffer);
    if (!id) continue;
    const bool is_past_use = action.before_op > cached->uses[static_cast<size_t>(action.buffer)].second;
    if (action.kind == Action::kRecompute) {
      drop(*id);
    } else if (action.kind == Action::kDiscard) {
      if (!is_past_use ||
          (cached->calls && cached->calls->is_discarded_after_use[static_cast<size_t>(action.buffer)]))
        add_pending(action.kind, *id);
    } else {
      const bool for_next_step = action.kind == Action::kCopyIn && is_past_use && state.count(*id) &&
                                 !(cached->calls && static_cast<size_t>(action.before_op) < cached->ops());
      if (!for_next_step) add_pending(action.kind, *id);
    }
  }
}

void PlanFollower::note_replay_input(Id buffer, const Recording& step) {
  const auto late = std::find_if(late_copies_.begin(), late_copies_.end(),
                                 [&](int each) { return find(each, step) == buffer; });
  if (late != late_copies_.end()) late_copies_.erase(late), add_pending(Action::kCopyOut, buffer);
}

// The step's buffer that corresponds to a buffer of the plan's trace, if there is one yet.
std::optional<Id> PlanFollower::find(int buffer, const Recording& step) const {
  const Recording& planned = *cached_->recording;
  if (static_cast<size_t>(buffer) >= planned.ids.size()) {  // a temporary
    if (!cached_->calls || !step.calls) return std::nullopt;
    const auto value = static_cast<size_t>(cached_->calls->index->values[static_cast<size_t>(buffer)]);
    return value < step.calls->values.size() ? std::optional(step.calls->values[value].buffer) : std::nullopt;
  }
  const bool is_from_this_step = buffer >= planned.inherited;
  const auto number =
      static_cast<size_t>(is_from_this_step ? buffer - planned.inherited + step.inherited : buffer);
  if (number >= (is_from_this_step ? step.ids.size() : static_cast<size_t>(step.inherited)))
    return std::nullopt;
  return step.ids[number];
}

void PlanFollower::add_pending(Kind kind, Id buffer) {
  if (kind == Action::kCopyIn) drop(Action::kCopyOut, buffer);
  if (kind != Action::kCopyOut) drop(buffer);
  queues_[kind].emplace_back(buffer, pending_[kind][buffer] = ++serial_);
}

std::optional<Id> PlanFollower::next(Kind kind) {
  for (auto& queue = queues_[kind]; !queue.empty(); queue.pop_front()) {
    const auto found = pending_[kind].find(queue.front().first);
    if (found != pending_[kind].end() && found->second == queue.front().second) return found->first;
  }
  return std::nullopt;
}

}  // namespace stepkit::budget
