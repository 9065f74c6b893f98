// The part of the tape that acts before a write to something that recipes rely on.
#include "torch/tape.h"

namespace stepkit::torch {

void Tape::settle() {
  const OutsideCompiler untraced;
  const DeferredSignals deferred;
  for (const HandleRef& handle : swapper->handles()) {
    try {
      const Storage& record = Storage::of(handle);
      if (record.checksum && !record.value->is_abandoned) replayer.recompute(handle, false);
    } catch (const py::error_already_set& error) {
      if (!error.matches(error_type_)) throw;
    }
  }
  early_recipe_.reset();
  values_.drop_recipes();
  for (const HandleRef& handle : swapper->handles()) {
    if (!Storage::of(handle).checksum) const ValueRef last = std::move(Storage::of(handle).value);
  }
}

void Tape::settle_at_end() {
  const budget::CallPlan* const plan = swapper->engine().call_plan();
  if (!plan || !abandon_if_past(plan->last_replay_of_all)) settle();
}

// If the plan may abandon values and `op` has begun, abandons all that no planned replay needs any more.
bool Tape::abandon_if_past(int op) {
  const budget::CallPlan* const plan = swapper->engine().call_plan();
  const int now = swapper->engine().op();
  if (!plan || !plan->abandons || now < op) return false;
  if (std::exchange(abandoned_in_op_, now) == now) return true;
  for (const HandleRef& handle : swapper->handles()) {
    if (const ValueRef& value = Storage::of(handle).value) value->is_abandoned |= value->needed_until <= now;
  }
  return true;
}

void Tape::before_write(const py::iterable& tensors) {
  for (const py::handle tensor : tensors) {
    if (const std::optional<Sighting> seen = values_.sight(tensor))
      replayer.is_in_backward ? before_write_in_backward(*seen) : values_.overwrite(*seen);
  }
}

// An update in a gradient's hook usually comes after the last replay that reads its weight. If it does not,
// no later plan replays from that weight.
void Tape::before_write_in_backward(const Sighting& seen) {
  const ValueRef value = values_.of(seen);
  if (value->needed_until > swapper->engine().op()) return taint(*value);
  if (value->held.expired() || abandon_if_past(value->needed_until)) return;
  const budget::CallPlan* const plan = swapper->engine().call_plan();
  if (!plan || plan->discards_lingering) settle();
}

void Tape::taint(Value& value) {
  values_.tainted.insert(value.key);
  value.round = values_.round;
  values_.spoil(value);
}

}  // namespace stepkit::torch
