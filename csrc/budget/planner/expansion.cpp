#include "budget/planner/expansion.h"

#include <numeric>
#include <utility>

namespace stepkit::budget {
namespace {

constexpr int kMostReplaysOfEachCall = 6;

}  // namespace

bool Expansion::expand(const Recomputed& choice) {
  choice_ = &choice;
  steps_.clear(), stays_.clear(), discards_.clear(), step_of_op_.clear();
  is_discarded_.assign(flow_.values.size(), false);
  first_read_.assign(flow_.values.size(), -1);
  last_read_.assign(flow_.values.size(), -1);
  needed_until_.assign(flow_.trace.calls.size(), -1);
  discarded_bytes_ = 0, replay_ms_ = 0;
  auto discard = flow_.discards.begin(), wanted = flow_.returns.begin();
  for (int k = 0; k < flow_.ops(); ++k) {
    for (; wanted != flow_.returns.end() && wanted->op == k; ++wanted) {
      if (is_discarded_[wanted->buffer]) burst(wanted->buffer, k);
      if (steps_.count() - k > kMostReplaysOfEachCall * flow_.calls()) return false;
    }
    step_of_op_.push_back(steps_.count());
    steps_.push_back({k, -1, flow_.op(k).ms, flow_.level[k] - discarded_bytes_, 0});
    for (; discard != flow_.discards.end() && discard->op == k; ++discard) {
      if (!choice[discard->buffer]) continue;
      is_discarded_[discard->buffer] = true;
      discarded_bytes_ += flow_.values[discard->buffer].size;
      discards_.push_back({step_of_op_.back(), discard->buffer});
    }
  }
  hold_inputs();
  return true;
}

bool Expansion::is_absent(int buffer, int op) const {
  return is_discarded_[buffer] || ((*choice_)[buffer] && flow_.values[buffer].last_op < op);
}

void Expansion::burst(int buffer, int op) {
  constexpr int kInThisBurst = -2;
  const auto include = [&](int call) {
    if (std::exchange(needed_until_[call], kInThisBurst) != kInThisBurst) burst_.push_back(call);
  };
  burst_.clear();
  include(flow_.values[buffer].maker);
  for (int i = 0; i < burst_.count(); ++i) {
    for (const int input : flow_.call(burst_[i]).reads) {
      if (is_absent(input, op)) include(flow_.values[input].maker);
    }
  }
  std::sort(burst_.begin(), burst_.end());
  const int first = steps_.count();
  for (int i = 0; i < burst_.count(); ++i) {
    needed_until_[burst_[i]] = first + burst_.count() - 1;
    for (const int input : flow_.call(burst_[i]).reads) {
      if (first_read_[input] < 0) first_read_[input] = first + i;
      last_read_[input] = first + i;
    }
  }

  changes_.assign(burst_.size(), 0);
  Bytes temporaries = 0, kept_of_call = 0;
  for (int i = 0; i < burst_.count(); ++i) {
    const Call& call = flow_.call(burst_[i]);
    if (!call.is_later_stage) kept_of_call = 0;
    const Bytes other_bytes = call.other_bytes_besides(kept_of_call);
    Bytes own = temporaries, swappable_inputs = 0;
    for (const int input : call.reads)
      swappable_inputs += is_absent(input, op) ? 0 : flow_.values[input].size;
    const Bytes before = flow_.level_before[op] - discarded_bytes_;
    for (const int output : call.writes) {
      const Bytes size = flow_.values[output].size;
      own += size;
      if (std::exchange(is_discarded_[output], false)) {
        discarded_bytes_ -= size, kept_of_call += size;
        stays_.push_back({Stay::kRefilled, output, first + i, first + i});
      } else if (is_absent(output, op) && last_read_[output] >= first) {
        temporaries += size, kept_of_call += size;
        changes_[last_read_[output] - first] += size;
        stays_.push_back({Stay::kTemporary, output, first + i, last_read_[output]});
      }
    }
    const Bytes unswappable = flow_.op(op).other_at_start + own + call.other_bytes + swappable_inputs;
    steps_.push_back({op, burst_[i], call.ms, before + own + other_bytes, unswappable, other_bytes});
    temporaries -= changes_[i];
    replay_ms_ += call.ms;
  }
}

void Expansion::hold_inputs() {
  Table<int> until(flow_.values.size(), -1);
  const auto need = [&](int v, int step) {
    int& end = (*choice_)[v] ? needed_until_[flow_.values[v].maker] : until[v];
    end = std::max(end, step);
  };
  discards_lingering_ = false;
  const int next_step = steps_.count();  // stands for any time after the last op
  for (const auto& [v, op] : flow_.trace.lingering) {
    need(v, op < flow_.ops() ? step_of_op_[op] : next_step);
    if (!(*choice_)[v]) continue;
    const int last = step_of_op_[flow_.values[v].last_op];
    stays_.push_back({Stay::kHeld, v, last, last, last});  // ends in a discard
    discards_lingering_ = true;
  }
  for (int c = flow_.calls() - 1; c >= 0; --c) {
    if (needed_until_[c] < 0) continue;
    for (const int input : flow_.call(c).reads) need(input, needed_until_[c]);
  }
  changes_.assign(steps_.size() + 1, 0);
  for (int v = 0; v < until.count(); ++v) {
    const Dataflow::Node& value = flow_.values[v];
    if (until[v] < 0 || value.persistent) continue;
    if (until[v] == next_step && flow_.trace.overlap > 0)
      changes_[0] += value.size, changes_[step_of_op_[flow_.trace.overlap - 1] + 1] -= value.size;
    until[v] = std::min(until[v], next_step - 1);
    int held_in = value.is_temporary() ? flow_.call(value.last_reader).op : value.last_op;
    if (value.is_temporary() && is_read_by_replay(v))
      held_in = std::min(held_in, steps_[first_read_[v]].op - 1);
    const int from = step_of_op_[held_in];
    if (from >= until[v]) continue;
    stays_.push_back({Stay::kHeld, v, from, until[v], std::max(from, last_read_[v])});
    changes_[from + !value.is_temporary()] += value.size;
    changes_[until[v] + 1] -= value.size;
  }
  Bytes held = 0;
  for (int s = 0; s < steps_.count(); ++s) steps_[s].level += held += changes_[s];
}

// A buffer that is not discarded is idle during a Wait or while held, until a replay or an op reads it.
void Expansion::count_idle() {
  changes_.assign(steps_.size() + 1, 0);
  double sum = 0, squares = 0;
  const auto add = [&](int v, int after, int before) {
    if (first_read_[v] > after) before = std::min(before, first_read_[v]);
    if (after >= before) return;
    const Bytes size = flow_.values[v].size;
    changes_[after + 1] += size, changes_[before] -= size;
    sum += static_cast<double>(size), squares += static_cast<double>(size) * static_cast<double>(size);
  };
  for (const auto& [v, after, before] : flow_.waits) {
    if (!(*choice_)[v] || !flow_.values[v].has_gap) add(v, step_of_op_[after], step_of_op_[before]);
  }
  for (const Stay& stay : stays_) {
    if (stay.kind == Stay::kHeld) add(stay.buffer, stay.from, stay.to);
  }
  idle_buffer_bytes_ = squares / std::max(sum, 1.0);
  Bytes idle = flow_.persistent_bytes;
  for (int s = 0; s < steps_.count(); ++s) steps_[s].idle = idle += changes_[s];
}

// The trace for plan_swaps. Each Step becomes an op, and a buffer gets a new number each time that a replay
// refills it; `originals` maps those numbers back. What cannot be swapped goes into other_bytes: a burst's
// temporaries, and held buffers after their last use.
Trace Expansion::as_trace(Table<int>& originals) const {
  Trace trace{flow_.trace.sizes, std::vector<Op>(steps_.size()), flow_.trace.persistent};
  const auto op_at = [&](int step) -> Op& { return trace.ops[static_cast<size_t>(step)]; };
  originals.resize(flow_.values.size());
  std::iota(originals.begin(), originals.end(), 0);
  Table<int> current = originals;
  Table<Bytes> changes(steps_.size() + 1);
  for (const Stay& stay : stays_) {
    const Dataflow::Node& value = flow_.values[stay.buffer];
    if (stay.kind == Stay::kHeld && value.is_temporary()) op_at(stay.from).writes.push_back(stay.buffer);
    if (stay.kind == Stay::kRefilled) continue;
    changes[(stay.kind == Stay::kHeld ? stay.last_read : stay.from) + 1] += value.size;
    changes[stay.to + 1] -= value.size;
  }
  auto stay = stays_.begin();
  auto discard = discards_.begin();
  Bytes unswappable = 0;
  std::vector<int> refilled_by_call;
  for (int s = 0; s < steps_.count(); ++s) {
    const Step& step = steps_[s];
    const Op& original = flow_.op(step.op);
    Op& op = op_at(s);
    op.ms = step.ms;
    op.other_bytes = unswappable += changes[s];
    if (step.call < 0) {
      op.other_bytes += original.other_bytes;
      for (const int v : original.reads) op.reads.push_back(current[v]);
      for (const int v : original.writes) op.writes.push_back(current[v]);
      for (; discard != discards_.end() && discard->after == s; ++discard)
        op.reads.push_back(current[discard->buffer]);
      continue;
    }
    const Call& call = flow_.call(step.call);
    op.other_bytes += original.other_at_start + step.other_bytes;
    if (!call.is_later_stage) refilled_by_call.clear();
    op.reads = refilled_by_call;  // nothing can be swapped between two stages
    for (const int v : call.reads) {
      const Dataflow::Node& value = flow_.values[v];
      const bool is_temporary = (*choice_)[v] && value.last_op < step.op;
      if (!is_temporary && (value.persistent || value.first_op < step.op)) op.reads.push_back(current[v]);
    }
    for (const int v : call.writes) op.other_bytes += flow_.values[v].size;
    for (; stay != stays_.end() && stay->kind != Stay::kHeld && stay->from == s; ++stay) {
      if (stay->kind != Stay::kRefilled) continue;
      op.other_bytes -= trace.sizes.emplace_back(flow_.values[stay->buffer].size);
      op.writes.push_back(current[stay->buffer] = originals.count());
      refilled_by_call.push_back(op.writes.back());
      originals.push_back(stay->buffer);
    }
  }
  return trace;
}

Plan Expansion::plan(Limits limits, Link link) const {
  Table<int> originals;
  Plan plan = plan_swaps(as_trace(originals), limits, link).plan;
  std::vector<Action>& actions = plan.actions;
  for (Action& action : actions) action.buffer = originals[action.buffer];
  for (const Discard& discard : discards_)
    actions.push_back({Action::kDiscard, discard.buffer, discard.after + 1});
  for (const Stay& stay : stays_) {
    actions.push_back(
        {stay.kind == Stay::kHeld ? Action::kHold : Action::kRecompute, stay.buffer, stay.from});
    if (stay.kind != Stay::kRefilled) actions.push_back({Action::kDiscard, stay.buffer, stay.to + 1});
  }
  // Before each Step come discards, then swaps, then holds and replays. Here `before_op` still indexes Steps.
  const auto order = [](const Action& action) {
    const int rank = action.kind == Action::kDiscard ? 0 : action.kind < Action::kDiscard ? 1 : 2;
    return std::pair(action.before_op, rank);
  };
  std::stable_sort(actions.begin(), actions.end(), [&](auto& a, auto& b) { return order(a) < order(b); });
  for (Action& action : actions)
    action.before_op = action.before_op < steps_.count() ? steps_[action.before_op].op : flow_.ops();
  if (!discards_lingering_) return plan;
  Table<char> is_needed(flow_.values.size());
  for (const Lingering& each : flow_.trace.lingering) is_needed[each.buffer] = true;
  for (int c = 0; c < flow_.calls(); ++c) {
    for (const int input : flow_.call(c).reads) is_needed[input] |= needed_until_[c] >= 0;
  }
  for (int v = 0; v < is_needed.count(); ++v) {
    if (is_needed[v] && (*choice_)[v]) plan.recomputable.push_back(v);
  }
  return plan;
}

}  // namespace stepkit::budget
