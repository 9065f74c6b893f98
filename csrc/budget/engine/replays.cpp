// The engine's part in recomputation. It discards what the plan says, and makes room for replays. The front
// end runs them: see csrc/torch/replayer.h.
#include "budget/engine/engine.h"
#include "cpu/parallel.h"

namespace stepkit::budget {
namespace {

// Checksums run at about the speed of memory. A GPU's short kernels reach only a share of that.
constexpr double kCheckedPerMsByCore = 1.2e7, kShareOfGpuBandwidth = 0.55;

}  // namespace

bool Engine::begin_calls(std::shared_ptr<CallLog> log) {
  if (!recording_->complete || recording_->entries.empty() ||
      !plans_.wants_calls(mover_.follower.plan().get(), *recording_))
    return false;
  if (!call_plan()) stop_following();  // the calls are for another plan, which needs their times
  recording_->calls = std::move(log);
  if (!policy_.is_on_cpu && gpu_bytes_per_ms_ == 0)
    gpu_bytes_per_ms_ = cuda::memory_bytes_per_ms(store_.queue().device);
  const double bytes_per_ms =
      policy_.is_on_cpu ? kCheckedPerMsByCore * cpu::num_threads() : kShareOfGpuBandwidth * gpu_bytes_per_ms_;
  recording_->calls->pass_ms_per_byte = 1 / bytes_per_ms;
  return true;
}

std::optional<Moment> Engine::now() const {
  if (!recording_ || !recording_->complete || recording_->entries.empty()) return std::nullopt;
  Moment moment{{}, op(), static_cast<int>(recording_->entries.back().pauses.size())};
  if (!is_following()) moment.mark.set(store_.queue());
  return moment;
}

const CallPlan* Engine::call_plan() const {
  const CachedPlan* const plan = mover_.follower.plan().get();
  return plan && plan->calls ? &*plan->calls : nullptr;
}

// Inputs of replays come under the budget once the program has let go of them. The meter has just been read.
void Engine::admit_replay_inputs() {
  const std::vector<Id> freed = poll_borrowed(Origin::kForReplay, {});
  for (const Id id : freed) {
    const Borrowed found = take_borrowed(id);
    store_.add_replay_input(id, found.bytes, found.alloc_stream);
    if (recording_) mover_.follower.note_replay_input(id, *recording_);
  }
  if (!freed.empty() && !is_following()) meter_.read();
}

void Engine::pause(bool before_op) {
  store_.use_current_stream();
  store_.remap_after_fork();
  if (pauses_ == 0 && is_following() && (admit_replay_inputs(), repeat_request(kPause - before_op))) {
    is_before_op_ = before_op;
  } else if (pauses_ == 0) {
    note_op_peak();
    level_at_pause_ = meter_.level();
    admit_replay_inputs();
    record_request(kPause - before_op);
    uses_.end_finished();
    PlanFollower& follower = mover_.follower;
    if ((is_before_op_ = before_op && follower.plan())) {
      follower.follow(follower.plan(), static_cast<int>(recording_->entries.size()), *recording_, store_);
      mover_.discard_planned();
      mover_.start_planned_copies();
    }
    meter_.read();
    begin_replay();
  }
  ++pauses_;
}

void Engine::begin_replay() {
  replay_.emplace().is_replay = true;
  if (in_step()) replay_->began.set(store_.queue());
}

// Returns the most that the replay allocated.
Bytes Engine::end_replay() {
  const std::optional<Reading> level = read_peak();
  Recording::Pause replay = std::move(*replay_);
  replay_.reset();
  if (recording_ && recording_->complete && !recording_->entries.empty()) {
    replay.ended.set(store_.queue());
    replay.work.bytes = level ? level->most : store_.resident_bytes();
    replay.work.unswapped_bytes = store_.alive_bytes() + recording_->entries.back().other_at_start;
    replay.uncertainty = level ? level->most - level->surely : 0;
    Recording::Entry& entry = recording_->entries.back();
    entry.replay_peak = std::max(entry.replay_peak, replay.work.bytes);
    entry.pauses.push_back(std::move(replay));
  }
  return level ? level->most - level->before : 0;
}

// An op from another thread ends the timing of a pause, though its replays go on.
void Engine::end_pause() {
  if (replay_) end_replay(), level_from_pauses_ += meter_.level() - level_at_pause_;
}

Bytes Engine::resume() {
  const bool is_repeated = pauses_ == 1 && is_following() && repeat_request(kResume);
  if (--pauses_ > 0 || is_repeated) return 0;
  const bool is_timed = replay_.has_value();
  const Bytes growth = is_timed ? end_replay() : 0;
  if (is_timed) level_from_pauses_ += meter_.level() - level_at_pause_;
  record_request(kResume);
  return growth;
}

bool Engine::prepare_replay(const std::vector<Use>& uses, Bytes coming, Bytes later) {
  store_.use_current_stream();
  const std::vector<Use> own = fetchable(uses);
  const uint64_t details = mix_hash(own.size(), coming);
  if (is_following() && repeat_request(details, own)) return true;
  const bool is_timed = replay_.has_value();
  is_timed ? static_cast<void>(end_replay()) : note_op_peak();
  if (is_timed) begin_replay();
  record_request(details);
  uses_.end_finished();
  uses_.begin(own);
  // A replay is never refused. If the step cannot fit, its next op is.
  strict_ = false;
  store_.take_waited();
  const Bytes resident_before = store_.resident_bytes();
  make_resident(own, [&] { return coming + margin(); });
  // A call that has no room for its trial is never replayed, so the margin is wanted, and not required.
  const bool has_room = closed_ || mover_.make_room(coming + margin()) || meter_.has_room(coming);
  if (is_before_op_ && !closed_) mover_.prefetch_planned(coming + later + margin());
  await(own);
  if (store_.resident_bytes() != resident_before) meter_.read();
  if (!is_timed) return has_room;
  if (store_.take_waited() && in_step()) replay_->resumed.emplace().set(store_.queue());
  replay_->work.by_kind = store_.resident_by_kind();
  const ByKind unmanaged = client_.unmanaged_bytes();
  for (size_t kind = 0; kind < unmanaged.size(); ++kind) replay_->work.by_kind[kind] += unmanaged[kind];
  return has_room;
}

void Engine::refill(Id id) {
  store_.use_current_stream();
  Buffer& buffer = store_.at(id);
  store_.refill(buffer);
  if (recording_) recording_->recomputed_bytes += buffer.bytes;
}

}  // namespace stepkit::budget
