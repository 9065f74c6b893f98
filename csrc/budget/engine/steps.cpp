// The start and the end of a step.
#include "budget/engine/engine.h"
#include "budget/engine/lingering.h"

namespace stepkit::budget {

void Engine::begin_step() {
  if (const std::optional<BudgetError> overrun = take_overrun()) throw *overrun;
  was_refused_ = false, tolerated_ = 0;
  meter_.begin_step();
  plans_.set_budget(meter_.ceiling());
  plans_.begin_step();
  store_.idle().clear_head();
  state_.begin_step();
  recording_ = std::make_shared<Recording>();
  for (const Id id : store_.ids()) {
    if (const Buffer& buffer = store_.at(id); !buffer.is_only_for_replay)
      recording_->add_buffer(id, buffer.discarded ? 0 : buffer.bytes, buffer.is_state);
  }
  recording_->inherited = static_cast<int>(recording_->ids.size());
  recording_->inherited_bytes = store_.state_bytes();
  mover_.pressured = false;
  most_growth_ = 0;
  request_signature_ = 0;
}

void Engine::end_step(Ending ending, Bytes request) {
  const bool succeeded = ending == Ending::kSuccess;
  // After running out of memory, the next step evicts all it can, so its failure says nothing of the ceiling.
  const bool has_evicted_all = ran_out_, shows_ceiling = ending == Ending::kOutOfMemory && !ran_out_;
  ran_out_ = ending == Ending::kOutOfMemory || (ran_out_ && !succeeded);
  bool was_followed = false;
  records_samples_ = false;
  std::exception_ptr failure;
  try {
    strict_ = false;
    store_.use_current_stream();
    was_followed = is_following() && (recording_->was_passive || repeat_request(kEnd));
    stop_following(was_followed);
    end_pause();
    // Not strict, so any error is deferred: the optimizer may have stepped, and a throw must mean it has not.
    close_op();
    record_request(kEnd);
    if (!succeeded) overrun_.reset();
    if (shows_ceiling) meter_.note_out_of_memory(request, mover_.follower.plan() != nullptr);
    uses_.locked.clear();
    if (succeeded && !recording_->was_passive) admit_borrowed({}, {}, OpKind::kSave);
    uses_.end_finished();
    if (const size_t ops = recording_->entries.size();
        succeeded && mover_.follower.plan() && mover_.follower.plan()->ops() == ops) {
      mover_.follower.follow(mover_.follower.plan(), static_cast<int>(ops), *recording_, store_);
      mover_.start_planned_copies();
      mover_.prefetch_planned(0);
    }
    if (succeeded && !store_.state().empty()) {
      if (recording_->complete) recording_->begin_leaving(store_.queue());
      state_.place_for_next_step(*recording_);
    }
  } catch (...) {
    failure = std::current_exception();
  }
  state_.end_step();
  limit_spare(std::nullopt);
  for (auto& copy : store_.take_copies()) {
    if (recording_->complete && !recording_->entries.empty())
      recording_->entries.back().copies.push_back(std::move(copy));
  }
  following_.reset();
  store_.take_moves();
  const std::shared_ptr<CachedPlan> plan = mover_.follower.plan();
  mover_.follower.clear();
  const std::shared_ptr<Recording> ended = std::exchange(recording_, nullptr);
  ended->numbers = {};
  ended->exact_peak = meter_.exact_peak();
  ended->final_peaks = ended->peaks();
  ended->wrote_new_pages = policy_.is_on_cpu && store_.host().capacity() > 2 * most_host_capacity_;
  most_host_capacity_ = std::max(most_host_capacity_, store_.host().capacity());
  if (ended->complete) ended->finish(store_.queue());
  ended->complete &= succeeded && !failure;
  last_ = {ended, plans_.insert(ended)};
  has_repeated_a_step_ |= last_.plan && last_.plan->runs >= 2;
  if (was_followed && ended->complete && plan == last_.plan && !policy_.is_on_cpu)
    plan->followed.add(plan->forecast, ended);
  // A run that departed from its own kind's reference is only partly recorded. The reference is dropped, so
  // that the next run is recorded whole and becomes the new one.
  if (std::exchange(departed_from_, nullptr) == last_.plan) {
    last_.plan->reference = nullptr;
  } else if (plan == last_.plan && !was_followed && !has_evicted_all && !plan->refusal && !overrun_ &&
             (!meter_.usage() || meter_.reached() <= meter_.ceiling())) {
    plan->reference = ended;
    if (ended->has_moves()) ended->samples.clear();
  }
  min_budget_so_far_ = std::max(min_budget_so_far_, ended->peaks().min_budget);
  if (store_.host().tier()) store_.host().tier()->expect_direct_use();
  if (failure) std::rethrow_exception(failure);
}

Summary Engine::summarise(const EndedStep& step) {
  plans_.prepare(*step.plan);
  client_.while_waiting([&] { step.recording->measure(); });
  Trace trace = step.recording->measure().trace;
  if (const std::optional<CallPlan>& calls = step.plan->calls; calls && calls->discards_lingering)
    trace = with_lingering(std::move(trace), *step.recording,
                           calls->abandons ? Linger::kAlways : Linger::kUntilBackward);
  return {step.plan->forecast, step.plan->link, store_.host().capacity(), min_budget_so_far_,
          policy_.may_swap ? trace : KeptState(*step.recording, client_).all_kept(trace)};
}

Bytes Engine::close() {
  store_.use_current_stream();
  const Bytes left_on_host = store_.close();
  closed_ = true;
  return left_on_host;
}

}  // namespace stepkit::budget
