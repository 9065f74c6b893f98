#include "swap/engine/advice.h"

#include <algorithm>

namespace stepkit::swap {

void Advice::begin(const std::vector<Id>& ids, int inherited, const std::set<Id>& state) {
  const Plan& plan = play_->forecast->plan;
  const std::vector<int>& resident = plan.resident_at_start;
  const int known = std::min(inherited, play_->recording->inherited);
  for (const Action& action : plan.actions) {
    if (action.kind == Action::kRelease && action.buffer < known)
      released_.insert(ids[static_cast<size_t>(action.buffer)]);
  }
  std::vector<std::pair<int, Id>> wanted;
  for (int buffer = 0; buffer < inherited; ++buffer) {
    const Id id = ids[static_cast<size_t>(buffer)];
    if (!play_->fits && !std::binary_search(resident.begin(), resident.end(), buffer)) {
      wish(Action::kCopyOut, id);
      wish(Action::kRelease, id);
    } else if (buffer < known && state.count(id)) {
      if (!ever_releases(id)) kept_.insert(id);
      if (const int first = play_->uses[static_cast<size_t>(buffer)].first; first >= 0)
        wanted.emplace_back(first, id);
    }
  }
  // State that comes and goes ends a step at home, whatever the plan has.
  std::sort(wanted.begin(), wanted.end());
  for (const auto& [first, id] : wanted) wish(Action::kCopyIn, id);
}

void Advice::follow(std::shared_ptr<Play> play, int op, const std::vector<Id>& ids, int inherited,
                    const std::set<Id>& state) {
  const bool is_new = play != play_;
  if (is_new) clear();
  is_new_ = is_new;
  if (!(play_ = play)) return;
  if (is_new) begin(ids, inherited, state);
  const Plan& plan = play->forecast->plan;
  const int recorded = play->recording->inherited;
  for (; cursor_ < plan.actions.size() && plan.actions[cursor_].before_op <= op; ++cursor_) {
    const Action& action = plan.actions[cursor_];
    const bool was_born = action.buffer >= recorded;
    const auto number = static_cast<size_t>(was_born ? action.buffer - recorded + inherited : action.buffer);
    if (number >= (was_born ? ids.size() : static_cast<size_t>(inherited))) continue;
    const bool for_next_step = action.kind == Action::kCopyIn &&
                               action.before_op > play->uses[static_cast<size_t>(action.buffer)].second;
    if (!(for_next_step && state.count(ids[number]))) wish(action.kind, ids[number]);
  }
}

void Advice::wish(Kind kind, Id buffer) {
  if (kind == Action::kCopyIn) drop(Action::kCopyOut, buffer);
  if (kind != Action::kCopyOut) drop(buffer);
  queues_[kind].emplace_back(buffer, wishes_[kind][buffer] = ++serial_);
}

std::optional<Id> Advice::next(Kind kind) {
  for (auto& queue = queues_[kind]; !queue.empty(); queue.pop_front()) {
    const auto found = wishes_[kind].find(queue.front().first);
    if (found != wishes_[kind].end() && found->second == queue.front().second) return found->first;
  }
  return std::nullopt;
}

}  // namespace stepkit::swap
