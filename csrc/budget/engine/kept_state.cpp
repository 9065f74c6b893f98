#include "budget/engine/kept_state.h"

#include <numeric>

#include "budget/planner/slack.h"

namespace stepkit::budget {

KeptState::KeptState(const Recording& run, Client& client) : run_(run) {
  for (int buffer = 0; buffer < static_cast<int>(run.ids.size()); ++buffer) {
    const Recording::Life& life = run.life_of(buffer);
    if (life.is_state && (buffer >= run.inherited || life.ended_before < run.entries.size())) {
      passing_.push_back(buffer);
    } else if (life.is_state && !client.is_frozen(run.ids[static_cast<size_t>(buffer)])) {
      lasting_.push_back(buffer);
    }
  }
}

// A kept buffer gets the size 0, and counts among the other bytes of the ops that it lives through. Weights
// have the first claim to the `room`, then gradients, and then optimizer state. Returns the kept buffers.
std::vector<int> KeptState::keep(Trace& trace, Bytes room) const {
  const auto size_of = [&](int buffer) -> Bytes& { return trace.sizes[static_cast<size_t>(buffer)]; };
  const int ops = static_cast<int>(trace.ops.size());
  Table<char> is_used(trace.sizes.size()), is_weight(is_used), is_persistent(is_used);
  for (const int buffer : trace.persistent) is_persistent[buffer] = true;
  for (const Op& op : trace.ops) op.for_each_buffer([&](int buffer) { is_used[buffer] = true; });
  for (const int buffer : lasting_) room -= (is_weight[buffer] = is_used[buffer]) ? size_of(buffer) : 0;
  Table<Bytes> spare, changes(trace.ops.size() + 1);
  for (const Op& op : trace.ops) {
    Bytes& left = spare.emplace_back(room - op.other_bytes);
    op.for_each_buffer([&](int buffer) { left -= is_weight[buffer] ? 0 : size_of(buffer); });
  }
  Slack slack(spare);
  std::vector<int> kept;
  const auto take = [&](int buffer, Bytes needed) {
    const Recording::Life& life = run_.life_of(buffer);
    const int end = static_cast<int>(std::min(life.ended_before, trace.ops.size())),
              first = std::min(static_cast<int>(life.first_op), end);
    if (first < end && slack.least(first, end) < needed) return false;
    slack.add(first, end, -needed);
    changes[first] += size_of(buffer), changes[end] -= size_of(buffer);
    size_of(buffer) = 0;
    return kept.push_back(buffer), true;
  };
  bool has_kept_all = slack.least(0, ops) >= 0;
  // The buffers made last go first, since they take up room for the shortest time.
  for (auto buffer = passing_.rbegin(); buffer != passing_.rend(); ++buffer)
    has_kept_all &= !is_persistent[*buffer] || take(*buffer, size_of(*buffer));
  // If anything so far could not be kept, all lasting state is left for the planner to choose from.
  for (const int buffer : has_kept_all ? lasting_ : std::vector<int>())
    take(buffer, is_weight[buffer] ? 0 : size_of(buffer));
  std::partial_sum(changes.begin(), changes.end(), changes.begin());
  for (int k = 0; k < ops; ++k) {
    Op& op = trace.ops[static_cast<size_t>(k)];
    op.other_bytes += changes[k], op.other_at_start += changes[k];
  }
  return kept;
}

// The bytes of weights and optimizer state that the plan moves. Its predicted time leaves their copies out.
Bytes KeptState::moved_bytes(const Trace& trace, const Plan& plan) const {
  Table<char> stays(trace.sizes.size());
  for (const int buffer : plan.resident_at_start) stays[buffer] = true;
  for (const Action& action : plan.actions) stays[action.buffer] &= action.kind != Action::kRelease;
  Bytes bytes = 0;
  for (const int buffer : lasting_) bytes += stays[buffer] ? 0 : trace.sizes[static_cast<size_t>(buffer)];
  return bytes;
}

Forecast KeptState::plan(const Trace& whole, Limits limits, Link link) const {
  const auto round_trip_ms = [&](Bytes bytes) { return link.out_ms(bytes) + link.in_ms(bytes); };
  std::optional<Forecast> best;
  double least_ms = 0;
  for (const Bytes room_to_work : {Bytes{0}, limits.budget / 16, limits.budget / 4}) {
    Trace trace = whole;
    const Bytes room = limits.may_swap ? limits.budget - room_to_work : kUnlimited;
    const std::vector<int> kept = limits.budget < kUnlimited ? keep(trace, room) : std::vector<int>();
    Forecast made = make_plan(trace, limits, link);
    if (run_.has_uncounted_growth && made.timeline.replays.empty())
      made = postpone_fetches(trace, std::move(made), limits, link);
    std::set<int> resident(kept.begin(), kept.end());
    resident.insert(made.plan.resident_at_start.begin(), made.plan.resident_at_start.end());
    made.plan.resident_at_start.assign(resident.begin(), resident.end());
    const double ms = made.predicted_ms() + round_trip_ms(moved_bytes(trace, made.plan));
    if (best && ms >= least_ms) break;
    const double stall_ms = made.timeline.stall_ms - link.drag * made.timeline.copying_ms();
    best = std::move(made), least_ms = ms;
    if (kept.empty() || stall_ms <= round_trip_ms(limits.budget / 16)) break;
  }
  return std::move(*best);
}

}  // namespace stepkit::budget
