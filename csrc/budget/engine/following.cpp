// The follow mode. A step that is like an earlier one, its *reference*, repeats that step's moves request by
// request. A *request* is a call of the engine that may move buffers. The step decides nothing, polls only
// the buffers that it moves or takes in, and times nothing. At the first request that differs it goes back to
// recording, and takes what it has not recorded from the reference.
#include "budget/engine/engine.h"

namespace stepkit::budget {

uint64_t Engine::signature_of_request(uint64_t details) const {
  const uint64_t own = mix_hash(request_signature_ + 1, static_cast<int64_t>(details));
  const uint64_t buffers =
      mix_hash(mix_hash(own, recording_->new_ids), static_cast<int64_t>(recording_->ids.size()));
  return mix_hash(buffers, store_.resident_bytes());
}

void Engine::record_request(uint64_t details) {
  end_request();
  if (!recording_ || !recording_->complete) return;
  request_signature_ = signature_of_request(details);
  Usage before = client_.usage().value_or(Usage{});
  before.peak = std::exchange(peak_since_request_, 0);
  recording_->requests.push_back({request_signature_, before});
}

void Engine::end_request() {
  std::vector<Move> moves = store_.take_moves();
  if (!recording_ || !recording_->complete || recording_->requests.empty() || is_following()) return;
  Recording::Request& request = recording_->requests.back();
  for (const Move& move : moves) request.moves.push_back({move.kind, recording_->place_of(move.buffer)});
  request.spare_limit = spare_limit_;
}

void Engine::start_following() {
  const CachedPlan* const plan = mover_.follower.plan().get();
  const size_t done = recording_->requests.size();
  if (!plan || !plan->can_be_repeated() || (recording_->calls && !plan->calls) || pauses_ > 0) return;
  if (ran_out_ || overrun_ || meter_.reached() > meter_.ceiling()) return;
  const std::vector<Recording::Request>& known = plan->reference->requests;
  if (done > known.size() || known[done - 1].signature != request_signature_) return;
  client_.while_waiting([&] { plan->reference->measure(); });
  drop_samples();
  following_ = {done, std::max<Bytes>(meter_.ceiling() - plan->reference->peaks().peak, 0) / 2,
                recording_->requests.back().before.ever_allocated - known[done - 1].before.ever_allocated};
  recording_->begin_following(plan->reference);
}

// Whether the device's memory is as it was in the reference, and has stayed within the budget.
bool Engine::confirm_level(const Usage& expected) {
  const std::optional<Reading> level = read_peak();
  if (!level) return true;
  Following& step = *following_;
  const Bytes excess = meter_.usage()->current - expected.current;
  const Bytes extra = meter_.usage()->ever_allocated - expected.ever_allocated;
  const Bytes more = extra - std::exchange(step.extra_allocated, extra);
  if (meter_.peak_since_last_read()) {
    if (level->surely > expected.peak + std::max<Bytes>(excess, 0) + expected.peak / 64)
      step.unexpected_peak = level->surely;
  } else if (more > step.tolerance) {
    // A GPU's count does not say how high memory went between two readings, only how much was allocated.
    step.unexpected_peak = std::min(recording_->reference->peaks().peak + more, level->most);
  }
  if (level->surely > meter_.ceiling()) step.unexpected_peak = level->surely;
  if (step.unexpected_peak || excess > step.tolerance || -excess > drift_of(limits_.budget)) return false;
  step.most_excess = std::max(step.most_excess, excess);
  return true;
}

bool Engine::repeat_move(const Recording::PlacedMove& move) {
  Buffer* const buffer = store_.find(recording_->id_at(move.place));
  if (!buffer || buffer->discarded) return false;
  if (move.kind == Move::kStage)
    return !buffer->resident && store_.can_stage(*buffer) && store_.stage(*buffer);
  if (move.kind == Move::kFetch) {
    const bool may_fetch = !buffer->resident && (!buffer->is_state || state_.may_fetch(*buffer));
    return may_fetch && store_.fetch(*buffer, true);
  }
  if (!buffer->resident || !uses_.end_if_finished(*buffer)) return false;
  if (move.kind == Move::kCopyOut) return store_.copy_out(*buffer);
  if (move.kind == Move::kDiscard) return store_.discard(*buffer);
  mover_.pressured = true;
  mover_.evict(*buffer);
  return !buffer->resident;
}

bool Engine::repeat_request(uint64_t details, const std::vector<Use>& uses) {
  const std::vector<Recording::Request>& known = recording_->reference->requests;
  const size_t place = following_->requests;
  const uint64_t signature = signature_of_request(details);
  const auto is_served = [&] {
    if (place == known.size() || known[place].signature != signature) return false;
    const Recording::Request& request = known[place];
    const bool reads =
        policy_.is_on_cpu || details == kEnd || place % (1 + known.size() / kGpuReadingsInStep) == 0;
    if (reads && !confirm_level(request.before)) return false;
    const Bytes moved_before = recording_->moved_bytes;
    const bool has_moved = std::all_of(request.moves.begin(), request.moves.end(), [&](const auto& move) {
      return (move.kind == Move::kFetch || !includes(uses, recording_->id_at(move.place))) &&
             repeat_move(move);
    });
    if (policy_.is_on_cpu && !request.moves.empty()) meter_.read();
    store_.take_moves();
    recording_->count_untimed(store_.take_copies());
    if (recording_->moved_bytes != moved_before) store_.trim_heap(limits_.budget);
    limit_spare(request.spare_limit);
    return has_moved && std::all_of(uses.begin(), uses.end(),
                                    [this](const Use& use) { return store_.at(use.buffer).resident; });
  };
  if (!is_served()) return stop_following(), false;
  ++following_->requests;
  request_signature_ = signature;
  for (const Use& use : uses) store_.begin_use(store_.at(use.buffer), use.writes);
  await(uses);
  return true;
}

void Engine::stop_following(bool is_whole) {
  if (!following_) return;
  Following followed = *std::exchange(following_, std::nullopt);
  const std::optional<Reading> level = read_peak();
  const bool is_exact = meter_.peak_since_last_read().has_value();
  if (level && !is_whole && !followed.unexpected_peak && (is_exact || level->surely > meter_.ceiling()))
    followed.unexpected_peak = level->surely;
  recording_->end_following(
      store_.queue(), is_whole ? 0 : followed.requests,
      is_whole && is_exact ? meter_.reached() - recording_->reference->peaks().peak : followed.most_excess);
  if (!is_whole) departed_from_ = mover_.follower.plan();
  if (recording_->calls) recording_->earlier = mover_.follower.plan()->recording;

  // The current op is recorded from here on.
  Recording::Entry& op = recording_->entries.back();
  // Resident bytes are not comparable after a passive step: only its reference had the gradients as buffers.
  level_from_pauses_ = recording_->was_passive ? 0 : store_.resident_bytes() - op.resident;
  sure_other_ = op.other_bytes - op.uncertainty;
  if (followed.unexpected_peak && (pauses_ == 0 || *followed.unexpected_peak > meter_.ceiling())) {
    const bool is_op_s_own = is_exact && op.replay_peak <= op.other_at_start;
    const Bytes in_buffers = is_op_s_own ? op.resident : std::max(op.resident, store_.resident_bytes());
    op.other_bytes = std::max(op.other_bytes, *followed.unexpected_peak - in_buffers);
    if (pauses_ == 0 && is_exact) sure_other_ = op.other_bytes;
  }
  if (!recording_->was_passive) {  // a step that was passive to its end has no op left to make room for
    for (const Recording::Entry& each : recording_->entries)
      most_growth_ = std::max(most_growth_, each.growth());
  }
  uses_.poll_all();
  for (const auto& [id, borrowed] : borrowed_) polls_of(borrowed.origin).add(id, borrowed.bytes);
  if (pauses_ > 0) level_at_pause_ = meter_.level(), begin_replay();
}

}  // namespace stepkit::budget
