// The passive mode, for a followed step whose reference moved nothing. The front end then registers no saved
// tensor and locks no weight. At each hook it only takes a *sample* of the step: the engine confirms that the
// hook and the memory in use are as they were in the reference. At the first difference the front end
// registers all that is alive, and the rest of the step runs with no plan.
#include "budget/engine/engine.h"

namespace stepkit::budget {

void Engine::begin_sampling() {
  const std::shared_ptr<CachedPlan>& plan = mover_.follower.plan();
  if (!has_plan() || !plan->fits || !meter_.usage() || pauses_ > 0) return;
  const size_t ops = recording_->entries.size();
  if (!is_following()) {
    if (is_power_of_two(plan->runs + 1)) return;  // a new plan is made from this run, so it is no reference
    recording_->ops_before_samples = ops;
    peak_since_sample_ = peak_since_request_;
    records_samples_ = true;
    return;
  }
  const Recording& reference = *recording_->reference;
  const bool is_comparable = !reference.samples.empty() && reference.ops_before_samples == ops &&
                             reference.inherited == recording_->inherited;
  // A passive step that departs loses its plan, so only a step that is very likely of this kind goes passive.
  const bool is_expected =
      last_.plan == plan && !plan->forbids_passive && !plans_.has_other_kind_beginning_as(*recording_, *plan);
  if (!is_comparable || !is_expected || !store_.is_at_rest()) return;
  recording_->take_buffers_of_reference();
  uses_.locked.clear();
  passive_ = {0, store_.queue().stream};
}

void Engine::drop_samples() {
  if (std::exchange(records_samples_, false)) recording_->samples.clear();
}

void Engine::record_sample(uint64_t details) {
  if (pauses_ > 0 || !recording_->complete || !has_plan()) return drop_samples();
  std::vector<Recording::Sample>& samples = recording_->samples;
  const size_t ops = recording_->entries.size(),
               stride = 1 + mover_.follower.plan()->ops() / kGpuReadingsInStep;
  const bool is_due = !samples.empty() && samples.back().ops / stride != ops / stride;
  std::optional<Usage> before;
  if (policy_.is_on_cpu || is_due || details == kLastSample) {
    note_op_peak();
    (before = meter_.usage())->peak = std::exchange(peak_since_sample_, 0);
  }
  samples.push_back({details, before, ops});
}

bool Engine::sample(uint64_t details) {
  if (records_samples_) record_sample(details);
  if (!passive_) return false;
  const std::vector<Recording::Sample>& known = recording_->reference->samples;
  const size_t place = passive_->samples;
  const bool is_same = known[place].details == details && client_.stream() == passive_->stream &&
                       store_.resident_bytes() == store_.alive_bytes() &&
                       (!known[place].before || confirm_level(*known[place].before));
  if (!is_same) return false;
  if (++passive_->samples < known.size()) return true;
  passive_.reset();
  recording_->was_passive = true;
  recording_->take_ops_of_reference(recording_->reference->entries.size());
  return true;
}

bool Engine::waive_sample(Bytes growth) {
  if (!passive_ || growth > following_->tolerance) return false;
  return ++passive_->samples, true;
}

void Engine::end_passive() {
  if (!passive_) return;
  const size_t ops = recording_->reference->samples[std::exchange(passive_, std::nullopt)->samples].ops;
  recording_->take_ops_of_reference(ops);
  recording_->has_departed_passively = mover_.follower.plan()->forbids_passive = true;
  // Any saved buffer may have been handed out since it was last found idle.
  for (const Id id : store_.ids()) {
    if (!store_.at(id).is_state) store_.begin_use(store_.at(id), true);
  }
  stop_following();
  Bytes& in_use = recording_->entries.back().in_use;
  in_use = std::min(in_use, store_.in_use_bytes());
}

}  // namespace stepkit::budget
