#include "budget/engine/engine.h"

#include "core/errors.h"

namespace stepkit::budget {

void Engine::add(Id buffer, Bytes bytes, Origin origin) {
  if (origin == Origin::kBlank && bytes > limits_.budget) throw refusal(bytes, "for one array");
  const Stream stream = passive_ ? passive_->stream : client_.stream();
  if (recording_) recording_->note_new_id(buffer);
  if (borrowed_.count(buffer)) take_borrowed(buffer);
  if (origin == Origin::kBlank) return admit(buffer, bytes, kOther, stream, false);
  if (origin == Origin::kResident) return admit(buffer, bytes, kSaved, stream, true);
  borrowed_[buffer] = {bytes, stream, origin};
  if (!is_following()) polls_of(origin).add(buffer, bytes);
}

void Engine::admit(Id buffer, Bytes bytes, Kind kind, Stream alloc_stream, bool resident) {
  store_.add(buffer, bytes, kind, alloc_stream, resident);
  if (!recording_) return;
  recording_->add_buffer(buffer, bytes, false);
  recording_->saved_so_far += bytes;
}

void Engine::add_state(Id buffer, Bytes bytes, Kind kind, Bytes misalignment, Address on_host) {
  store_.use_current_stream();
  if (recording_) recording_->note_new_id(buffer);
  if (!store_.add_state(buffer, bytes, kind, misalignment, on_host)) {
    throw BudgetError(
        concat("a model from the CPU has to fit in the host's copies whole at first, but ", host_shortage()),
        limits_.budget + 1);
  }
  if (recording_) recording_->add_buffer(buffer, bytes, true);
}

void Engine::remove(Id id) {
  if (borrowed_.count(id)) take_borrowed(id);
  Buffer* buffer = store_.find(id);
  if (!buffer) return;
  if (recording_) recording_->remove_buffer(id);
  uses_.in_use.remove(id);
  store_.remove(*buffer);
}

// Leaves out the buffers that are outside the budget, and the state that has to stay on the host.
std::vector<Use> Engine::fetchable(const std::vector<Use>& uses) {
  std::vector<Use> own;
  std::copy_if(uses.begin(), uses.end(), std::back_inserter(own), [&](const Use& use) {
    Buffer* buffer = store_.find(use.buffer);
    if (buffer && buffer->discarded) throw std::logic_error("a discarded buffer is used before its replay");
    return buffer && (!buffer->is_state || state_.may_fetch(*buffer));
  });
  return own;
}

void Engine::use(const std::vector<Use>& uses, OpKind kind, Bytes coming) {
  store_.use_current_stream();
  store_.remap_after_fork();
  const bool updates = kind == OpKind::kUpdate;
  strict_ = !updates && (in_step() || kind == OpKind::kUse);
  if (updates) state_.unlock();
  std::vector<Use> own = fetchable(uses);
  if (!own.empty() || in_step() || updates) run_op(own, kind, coming);
  if (!closed_) admit_borrowed(uses, std::move(own), kind);
  if (updates && store_.host().tier()) store_.host().tier()->expect_direct_use();
}

void Engine::prepare_for_holders(const std::vector<Use>& uses) {
  store_.use_current_stream();
  if (is_following() && repeat_request(uses.size())) return;
  if (pauses_ == 0 && in_step()) note_op_peak();
  record_request(uses.size());
  state_.prepare_for_holders(uses);
}

void Engine::lock(const std::vector<Use>& uses, OpKind kind) {
  uses_.locked.clear();
  if (!uses.empty()) use(uses, kind);
  for (const Use& used : uses) uses_.locked.insert(used.buffer);
}

void Engine::note_avoidable(Bytes bytes) {
  if (!recording_ || !recording_->op_is_open || !recording_->complete) return;
  Recording::Entry& entry = recording_->entries.back();
  if (meter_.usage()) {
    entry.avoidable = bytes;
  } else {
    entry.other_bytes = std::max(entry.other_bytes, bytes);
  }
}

void Engine::note_divisible(double share) {
  if (recording_ && recording_->op_is_open && recording_->complete)
    recording_->entries.back().indivisible = share;
}

void Engine::expect_growth(Bytes bytes, bool despite_plan) {
  // A step gets its plan only at its first save. Before that, steps that repeat must all make the same
  // requests, or they could not follow one another.
  const bool expects_plan = !has_saved() && has_repeated_a_step_;
  if (!in_step() || recording_->entries.empty()) return;
  if (despite_plan ? is_following() : has_plan() || expects_plan) return;
  most_growth_ = std::max(most_growth_, bytes);
  const size_t earlier = recording_->entries.back().pauses.size();
  pause(false);
  try {
    prepare_replay({}, bytes, 0);
  } catch (...) {
    resume();
    throw;
  }
  resume();
  std::vector<Recording::Pause>& pauses = recording_->entries.back().pauses;
  for (size_t i = earlier; i < pauses.size(); ++i) pauses[i].is_replay = false;
}

Bytes Engine::unmovable_bytes() {
  Bytes bytes = client_.usage().value_or(Usage{}).current;
  for (const Id id : store_.ids()) {
    if (store_.at(id).resident && !client_.is_held(id, true)) bytes -= store_.at(id).bytes;
  }
  for (const auto& [id, borrowed] : borrowed_) bytes -= client_.is_held(id, true) ? 0 : borrowed.bytes;
  return bytes;
}

// Finds the borrowed or held buffers that the program no longer refers to. The follow mode asks only about
// those that its reference found at this point.
std::vector<Id> Engine::poll_borrowed(Origin origin, const std::vector<Use>& uses) {
  const auto is_free = [&](Id id) { return !client_.is_held(id, true) && !includes(uses, id); };
  std::vector<Id> freed;
  if (is_following()) {
    for (const Recording::Place place : recording_->reference->requests[following_->requests - 1].freed) {
      const auto found = borrowed_.find(recording_->id_at(place));
      if (found != borrowed_.end() && found->second.origin == origin && is_free(found->first))
        freed.push_back(found->first);
    }
    return freed;
  }
  freed = polls_of(origin).poll(is_free);
  if (recording_) recording_->note_freed(freed);
  return freed;
}

// The buffer may be on a poll list although it was found free, if the step has stopped following since.
Engine::Borrowed Engine::take_borrowed(Id id) {
  const Borrowed found = borrowed_.at(id);
  borrowed_.erase(id), polls_of(found.origin).remove(id);
  return found;
}

// Each buffer gets an op of its own, because many can come at once, as autocast's copies of the weights do.
void Engine::admit_borrowed(const std::vector<Use>& uses, std::vector<Use> own, OpKind kind) {
  const std::vector<Id> freed = poll_borrowed(Origin::kBorrowed, uses);
  for (auto next = freed.begin(); next != freed.end(); ++next) {
    // A step that replays nothing would not have this buffer any more, and both must have the same ops.
    if (client_.is_left_to_replays(*next)) {
      borrowed_polls_.remove(*next), borrowed_.at(*next).origin = Origin::kForReplay;
      if (!is_following()) replay_input_polls_.add(*next, borrowed_.at(*next).bytes);
      continue;
    }
    const Borrowed found = take_borrowed(*next);
    admit(*next, found.bytes, kSaved, found.alloc_stream, true);
    own.push_back({*next, true});
    try {
      run_op(own, kind);
    } catch (...) {
      while (++next != freed.end()) borrowed_polls_.add(*next, borrowed_.at(*next).bytes);
      throw;
    }
    own.pop_back();
  }
}

void Engine::run_op(const std::vector<Use>& uses, OpKind kind, Bytes coming) {
  const cuda::Queue queue = store_.queue();
  const bool is_recorded = recording_ && recording_->complete;
  Recording::Entry entry;
  entry.kind = kind;
  end_pause();
  if (is_recorded) {
    entry.signature = recording_->signature_of(uses);
    entry.pattern = recording_->pattern_of(uses, kind);
    entry.calls_key = recording_->calls ? recording_->calls->key : 0;
    entry.saved_so_far = recording_->saved_so_far;
  }
  const auto details = [&] {
    const uint64_t own = mix_hash(entry.signature, 4 * coming + static_cast<Bytes>(kind));
    return mix_hash(own, call_plan() ? static_cast<int64_t>(entry.calls_key) : 0);
  };
  if (is_following() && (admit_replay_inputs(), repeat_request(details(), uses)))
    return recording_->follow_op(queue);
  if (is_recorded) entry.called.set(queue);
  close_op();
  admit_replay_inputs();
  record_request(details());
  uses_.end_finished();
  uses_.begin(uses);
  if (strict_ && !closed_) require_fit(uses);

  const size_t op = is_recorded ? recording_->entries.size() : 0;
  if (is_recorded && op == 0) recording_->baseline = meter_.other();
  // Before its first buffer a step's kind is unknown, and planning for the wrong kind would wait for the GPU.
  if (is_recorded && !recording_->ids.empty()) follow_plan(entry);
  store_.take_waited();
  const Bytes resident_before = store_.resident_bytes();
  const bool looks_ahead = kind != OpKind::kUpdate;
  for (const Use& use : uses) mover_.follower.drop(Action::kDiscard, use.buffer);
  if (pauses_ == 0) mover_.discard_planned();
  if (looks_ahead) mover_.start_planned_copies();
  make_resident(uses, [&] { return headroom(op, entry); });
  if (!closed_) {
    const bool maps_pages = kind == OpKind::kUpdate && policy_.is_on_cpu && meter_.usage();
    const Bytes mapped = maps_pages ? room_for_mapped_pages(limits_.budget, store_.absent_state_bytes()) : 0;
    const Bytes reserve = std::max(coming + margin(), headroom(op, entry)) + mapped;
    if (looks_ahead) mover_.prefetch_planned(reserve);
    require_room(0, uses);
    mover_.make_room(reserve);
    if (!mover_.follower.plan()) mover_.move_without_plan(kind, reserve);
    limit_spare(spare_limit_of(limits_.budget, expected_ops(), margin(), store_.absent_state_bytes() > 0) -
                mapped);
    if (!in_step()) limit_spare(std::nullopt);
    const CachedPlan* const plan = mover_.follower.plan().get();
    if (strict_ && mover_.pressured && plan && plan->refusal && plans_.is_final(*plan))
      refuse(*plan->refusal);
  }
  await(uses);

  entry.copies = store_.take_copies();
  const bool trimmed = store_.trim_heap(limits_.budget);
  const bool waited = store_.take_waited() || trimmed;
  if (!is_recorded) return;
  if (waited || !entry.copies.empty() || store_.resident_bytes() != resident_before) meter_.read();
  if (op == 0) meter_.excuse_start();
  if (waited) entry.resumed.emplace().set(queue);
  record(std::move(entry));
  if (recording_->complete && mover_.follower.is_new()) start_following();
}

void Engine::follow_plan(Recording::Entry& next) {
  PlanFollower& follower = mover_.follower;
  std::vector<Recording::Entry>& entries = recording_->entries;
  follower.follow(
      recording_->has_departed_passively ? nullptr : plans_.match(follower.plan(), *recording_, next),
      static_cast<int>(entries.size()), *recording_, store_);
  if (!follower.is_new()) return;
  // Planning is no part of any op or stall.
  if (!entries.empty()) {
    Recording::Pause& planning = entries.back().pauses.emplace_back();
    planning.began = std::move(next.called);
    planning.ended.set(store_.queue());
  }
  next.called.set(store_.queue());
}

// No earlier op has made room for state that was not staged, so room is made here for it and the `reserve`.
void Engine::make_resident(const std::vector<Use>& uses, const std::function<Bytes()>& reserve) {
  for (const Use& use : uses) {
    Buffer& buffer = store_.at(use.buffer);
    mover_.follower.drop(use.buffer);
    if (buffer.resident) continue;
    if (buffer.is_state) mover_.make_room(buffer.bytes + reserve());
    require_room(buffer.bytes, uses);
    mover_.fetch_now(buffer, !closed_);
  }
}

// State is still on the host if another thread took hold of it just before its fetch.
void Engine::await(const std::vector<Use>& uses) {
  for (const Use& use : uses) {
    if (Buffer& buffer = store_.at(use.buffer); buffer.resident) store_.await(buffer);
  }
}

// The number of ops in the whole step, as far as it is known.
size_t Engine::expected_ops() const {
  if (const CachedPlan* const plan = mover_.follower.plan().get()) return plan->ops();
  return std::max(recording_ ? recording_->entries.size() : 0,
                  last_.recording ? last_.recording->entries.size() : 0);
}

Bytes Engine::margin() const {
  const std::shared_ptr<CachedPlan>& plan = mover_.follower.plan();
  if (!meter_.usage()) return 0;
  // A plan that is not to swap may use half of its margin before the engine evicts to restore it.
  if (plan && !policy_.may_swap && !plan->refusal) return plan->margin / 2;
  return plan ? plan->margin : mover_.pressured ? policy_.margin(meter_.ceiling(), expected_ops()) : 0;
}

void Engine::limit_spare(std::optional<Bytes> bytes) {
  if (std::exchange(spare_limit_, bytes) != bytes) client_.limit_spare(bytes);
}

// The room to leave for what the program will allocate before it next calls the engine.
Bytes Engine::headroom(size_t op, const Recording::Entry& next) const {
  if (!meter_.usage()) return 0;
  if (ran_out_) return limits_.budget;
  if (const std::shared_ptr<CachedPlan>& plan = mover_.follower.plan()) {
    const Bytes growth = std::max(plan->growth_of(op), plans_.growth_at(op, next, recording_->baseline));
    return growth + margin();
  }
  // An update declares its own growth. With no estimate, an op is allowed at least half of the room for
  // buffers.
  if (next.kind == OpKind::kUpdate || !in_step()) return 0;
  const std::optional<Bytes> expected = plans_.expected_growth(op, next);
  return expected ? *expected + margin() : std::max(most_growth_, (meter_.ceiling() - meter_.other()) / 2);
}

// A GPU's allocator does not say how high memory went between two calls, unless that set a new peak. The
// upper bound is the lesser of the allocator's peak and the level if nothing had been freed.
std::optional<Engine::Reading> Engine::read_peak() {
  const std::optional<Usage> before = meter_.usage(), &now = meter_.usage();
  meter_.read();
  if (!now || !before) return std::nullopt;
  const Bytes unfreed = before->current + now->ever_allocated - before->ever_allocated;
  const std::optional<Bytes>& known = meter_.peak_since_last_read();
  const Bytes at_ends = std::max(before->current, now->current);
  const Bytes most = std::max(known.value_or(std::min(unfreed, now->peak)), at_ends);
  const Bytes surely = known || now->peak > before->peak ? most : at_ends;
  meter_.note_level(surely);
  peak_since_request_ = std::max(peak_since_request_, surely);
  peak_since_sample_ = std::max(peak_since_sample_, surely);
  return Reading{most, surely, before->current};
}

void Engine::note_op_peak() {
  const std::optional<Reading> level = read_peak();
  if (!level || !recording_ || !recording_->op_is_open) return;
  Recording::Entry& entry = recording_->entries.back();
  const Bytes in_buffers = entry.resident + level_from_pauses_;
  entry.other_bytes = std::max(entry.other_bytes, level->most - in_buffers);
  call_peak_ = std::max(call_peak_, level->most - in_buffers + entry.saved_so_far);
  sure_other_ = std::max(sure_other_, level->surely - in_buffers);
  entry.uncertainty = entry.other_bytes - sure_other_;
}

void Engine::name_temporaries(Recording::Entry& entry, Bytes known_at_start) {
  const size_t op = recording_->entries.size() - 1;
  if (!has_plan()) {
    entry.temporaries = client_.temporaries(entry.other_at_start - known_at_start,
                                            entry.other_bytes - sum_of(entry.other_by_kind));
  } else if (const auto& planned = mover_.follower.plan()->recording->entries; op < planned.size()) {
    entry.temporaries = planned[op].temporaries;
  }
}

std::vector<Temporary> Engine::latest_temporaries() const {
  if (!recording_) return {};
  const std::vector<Recording::Entry>& entries = recording_->entries;
  const size_t ended = entries.size() - (recording_->op_is_open && !entries.empty());
  return ended ? recording_->temporaries_of(entries[ended - 1]) : std::vector<Temporary>();
}

void Engine::close_op() {
  note_op_peak();
  if (!recording_ || !std::exchange(recording_->op_is_open, false) || !meter_.usage()) return;
  Recording::Entry& entry = recording_->entries.back();
  const Bytes known_at_start = sum_of(entry.other_by_kind);
  const ByKind at_end = client_.unmanaged_bytes();
  for (size_t kind = 0; kind < at_end.size(); ++kind)
    entry.other_by_kind[kind] = std::max(entry.other_by_kind[kind], at_end[kind]);
  most_growth_ = std::max(most_growth_, entry.growth());
  name_temporaries(entry, known_at_start);

  // A new kind of step may pass the budget because it moved too little in time. That is an error only if
  // moving everything would not have been enough. The allocation has already succeeded, so such a step
  // finishes and the error is thrown later.
  const CachedPlan* const plan = mover_.follower.plan().get();
  const bool repeats = plan && !plan->is_scaled() && entry.uncertainty == 0;
  const Bytes needed = repeats ? entry.other_bytes + entry.in_use : entry.least_needed();
  if (needed <= (overrun_ ? overrun_->min_budget : limits_.budget)) return;
  overrun_ = refusal(
      needed, concat("at once, of which ", size_text(needed - entry.in_use), " cannot be swapped"), true);
  if (repeats && strict_ && needed > tolerated_) refuse(*overrun_);
}

void Engine::record(Recording::Entry entry) {
  for (const PollList::Item& item : uses_.in_use.largest()) {
    if (const Buffer& buffer = store_.at(item.id); !buffer.is_only_for_replay)
      (buffer.being_written ? entry.writes : entry.reads).push_back(recording_->numbers.at(item.id));
  }
  entry.resident = store_.resident_bytes();
  entry.resident_by_kind = store_.resident_by_kind();
  entry.other_by_kind = client_.unmanaged_bytes();
  entry.alive = store_.alive_bytes();
  entry.in_use = store_.in_use_bytes();
  entry.other_bytes = entry.other_at_start = sure_other_ = meter_.other();
  level_from_pauses_ = 0;
  recording_->has_uncounted_growth |= !meter_.usage() && entry.kind == OpKind::kRestore;
  recording_->entries.push_back(std::move(entry));
  recording_->op_is_open = true;
  if (recording_->entries.size() == Recording::kMostOps) {
    recording_->finish(store_.queue());
    recording_->complete = false;
    mover_.follower.clear();
  }
}

}  // namespace stepkit::budget
