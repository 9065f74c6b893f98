#include "swap/engine/advice.h"

#include <algorithm>

namespace stepkit::swap {

void Advice::follow(std::shared_ptr<Play> play, int op, const std::vector<Id>& ids, int inherited) {
  const bool is_new = play != play_;
  if (is_new) clear();
  is_new_ = is_new;
  if (!(play_ = play)) return;
  const Plan& plan = play->forecast->plan;
  const int recorded = play->recording->inherited;
  if (is_new && !play->fits) {
    const std::vector<int>& resident = plan.resident_at_start;
    for (int buffer = 0; buffer < inherited; ++buffer) {
      if (!std::binary_search(resident.begin(), resident.end(), buffer)) {
        wish(Action::kCopyOut, ids[static_cast<size_t>(buffer)]);
        wish(Action::kRelease, ids[static_cast<size_t>(buffer)]);
      }
    }
  }
  for (; cursor_ < plan.actions.size() && plan.actions[cursor_].before_op <= op; ++cursor_) {
    const Action& action = plan.actions[cursor_];
    const bool was_born = action.buffer >= recorded;
    const auto number = static_cast<size_t>(was_born ? action.buffer - recorded + inherited : action.buffer);
    if (number < (was_born ? ids.size() : static_cast<size_t>(inherited))) wish(action.kind, ids[number]);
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
