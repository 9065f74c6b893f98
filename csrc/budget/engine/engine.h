// Keeps a front end's buffers within a budget. Plans only make it faster: on-demand eviction and fetching
// keep the budget and the contents right whatever the program does. Only one thread may call in at a time.
#pragma once

#include "budget/engine/state_policy.h"

namespace stepkit::budget {

struct EndedStep {
  std::shared_ptr<Recording> recording;
  std::shared_ptr<CachedPlan> plan;  // for its kind of step
};

struct Summary {
  std::shared_ptr<const Forecast> forecast;
  Link link;
  Bytes host_bytes;
  Bytes min_budget_so_far;
  Trace trace;  // to predict other budgets from
};

class Engine {
 public:
  enum class Origin {
    kBlank,      // has no memory until its first use
    kResident,   // has memory now
    kBorrowed,   // has memory, but stays outside the budget while the program refers to it
    kForReplay,  // like kBorrowed, but kept only for replays. In no op, unless re-added with another origin
  };

  enum class Ending { kSuccess, kFailure, kOutOfMemory };

  Engine(Client& client, Device device, Limits limits, Bytes host_budget, Policy policy = {})
      : client_(client), limits_(limits), policy_(policy), store_(client, device, host_budget) {}

  void add(Id buffer, Bytes bytes, Origin origin);
  void remove(Id buffer);
  // Makes the buffers resident and ready in the current stream, for as long as the program refers to them.
  // Also makes room for `coming` bytes that the program is about to allocate.
  void use(const std::vector<Use>& uses, OpKind kind, Bytes coming = 0);
  // Like `use`, and keeps the buffers resident until the next `lock` or update.
  void lock(const std::vector<Use>& uses, OpKind kind);
  const std::set<Id>& locked() const { return uses_.locked; }

  // State is resident, unless its contents are `on_host`.
  void add_state(Id buffer, Bytes bytes, Kind kind, Bytes misalignment, Address on_host);
  // See StatePolicy::evict and StatePolicy::prepare_for_holders.
  void evict_state(const std::vector<Id>& state) { state_.evict(state); }
  void prepare_for_holders(const std::vector<Use>& uses);
  // Leaves `bytes` of the current op's growth out of the least budget that the step needs. New optimizer
  // state, for example, is allocated only once.
  void note_avoidable(Bytes bytes);
  // Says that a smaller budget would split the current op, leaving as little as `share` of its growth.
  void note_divisible(double share);

  // In a step with no plan of its own, makes room for `bytes` now and before each later op. `despite_plan`
  // makes room in a recorded step that has a plan too, for when that plan must be another kind of step's.
  void expect_growth(Bytes bytes, bool despite_plan = false);
  bool has_plan() const { return mover_.follower.plan() && !mover_.follower.plan()->is_scaled(); }
  // Unlike `has_plan`, this also counts a plan that was scaled from steps of other sizes.
  bool has_any_plan() const { return mover_.follower.plan() != nullptr; }
  // The memory in use, without the buffers that could leave now.
  Bytes unmovable_bytes();

  // A step is recorded, and follows the plan of an earlier one that began the same way.
  void begin_step();
  // `request` is the size of the allocation that ran out of memory, where that is known.
  void end_step(Ending ending, Bytes request = 0);
  // Whether this step has thrown a BudgetError, which the program may have caught in order to start over.
  bool was_refused() const { return was_refused_; }
  // A step that needed more than the budget, and was not stopped, leaves an error for the next step's start
  // to throw. This returns that error and clears it.
  std::optional<BudgetError> take_overrun() { return std::exchange(overrun_, std::nullopt); }
  // For a front end that can make later steps smaller: lets this step pass the budget, up to `most` bytes.
  // `excuse_overrun` drops the error of such a step and returns the bytes that it needed, or else 0.
  void tolerate(Bytes most) { tolerated_ = std::max(tolerated_, most); }
  Bytes excuse_overrun(Bytes most_needed) {
    return overrun_ && overrun_->min_budget <= std::min(tolerated_, most_needed) ? take_overrun()->min_budget
                                                                                 : 0;
  }
  bool in_step() const { return recording_ != nullptr; }
  // Whether the step is repeating an earlier one; see following.cpp. If not, it is being recorded.
  bool is_following() const { return following_.has_value(); }
  Bytes resident_bytes() const { return store_.resident_bytes(); }
  Bytes state_bytes() const { return store_.state_bytes(); }
  // The temporaries of the op that ended last in this step; none if no op has ended.
  std::vector<Temporary> latest_temporaries() const;
  // Its recording is null until a step has ended.
  const EndedStep& last_step() const { return last_; }
  // Measures and plans the step, if that has not been done.
  Summary summarise(const EndedStep& step);

  // For the passive mode; see passive.cpp. Call `begin_sampling` at most once in a step, and at the same
  // point in every step of a kind.
  void begin_sampling();
  // Whether the step is passive, or is being recorded as the reference of passive steps.
  bool is_sampling() const { return records_samples_ || passive_; }
  bool is_passive() const { return passive_.has_value(); }
  // `details` is a hash of what the front end is about to do. Returns true if the step is passive and matches
  // its reference, so that the front end can skip the work. Pass `kLastSample` just before `end_step`.
  static constexpr uint64_t kLastSample = ~uint64_t{0};
  bool sample(uint64_t details);
  // Skips a passive step's next sample and returns true, if there is room for the `growth` it could reveal.
  bool waive_sample(Bytes growth);
  // Records that the program dropped an autograd graph without a backward pass through it. A passive step can
  // ask whether its reference did so.
  void note_dropped_graph() { recording_->has_dropped_graph = true; }
  bool expects_dropped_graph() const { return recording_->reference->has_dropped_graph; }
  // Discards this step's samples, so that no step with this one as its reference is passive.
  void drop_samples();
  // Call once the front end has added its saved buffers, and before any other call but `add_state`.
  void end_passive();

  // Call once the step has saved a buffer. Returns whether to log its calls, and if so keeps `log`.
  bool begin_calls(std::shared_ptr<CallLog> log);
  bool has_saved() const { return recording_ && recording_->saved_so_far > 0; }
  // The number of the op that is running, or -1.
  int op() const { return recording_ ? static_cast<int>(recording_->entries.size()) - 1 : -1; }
  // Nothing once the step has grown too long to record.
  std::optional<Moment> now() const;
  // The most that the program has allocated at once since `begin_call`. Call both during a pause.
  void begin_call() {
    call_start_ = call_peak_ = meter_.other() + (recording_ ? recording_->saved_so_far : 0);
  }
  Bytes call_growth() const { return call_peak_ - call_start_; }
  // Null unless the step follows a plan that recomputes.
  const CallPlan* call_plan() const;
  // Replays run between `pause` and `resume`, and count as no part of the op. With `before_op` they serve the
  // next op, whose planned discards are made first. While the step is being recorded, `resume` returns the
  // most that the last replay allocated.
  void pause(bool before_op);
  Bytes resume();
  // Like `use`, for the inputs of a replay that will allocate `coming` bytes. The remaining replays of this
  // pause will allocate at most `later`. Returns whether there is room.
  bool prepare_replay(const std::vector<Use>& uses, Bytes coming, Bytes later);
  // The front end has given a discarded buffer its contents again.
  void refill(Id buffer);
  PlanCache& plans() { return plans_; }

  // Fetches every buffer for good. Returns the bytes of state that stay on the host.
  Bytes close();
  // Null for a buffer that is outside the budget.
  const Buffer* find(Id buffer) { return store_.find(buffer); }

 private:
  struct Borrowed {
    Bytes bytes;
    Stream alloc_stream;
    Origin origin;
  };

  struct Following {
    size_t requests;        // that have been served
    Bytes tolerance;        // by how much the level may exceed the reference's
    Bytes extra_allocated;  // `Usage::ever_allocated` minus the reference's, at the last reading
    Bytes most_excess = 0;
    std::optional<Bytes> unexpected_peak{};
  };

  struct Passive {
    size_t samples;  // that have been confirmed
    Stream stream;
  };

  // Asking a GPU's allocator for its count takes as long as launching several kernels.
  static constexpr size_t kGpuReadingsInStep = 4;
  // `details` is a hash of a request's arguments, or one of these.
  static constexpr uint64_t kEnd = ~uint64_t{0}, kResume = kEnd - 1, kPause = kEnd - 2;
  uint64_t signature_of_request(uint64_t details) const;
  void record_request(uint64_t details);
  void end_request();
  void start_following();
  // Returns false, and stops following, if the step has departed from its reference.
  bool repeat_request(uint64_t details, const std::vector<Use>& uses = {});
  bool repeat_move(const Recording::PlacedMove& move);
  bool confirm_level(const Usage& expected);
  void record_sample(uint64_t details);
  void stop_following(bool is_whole = false);

  std::vector<Use> fetchable(const std::vector<Use>& uses);
  void admit(Id buffer, Bytes bytes, Kind kind, Stream alloc_stream, bool resident);
  PollList& polls_of(Origin origin) {
    return origin == Origin::kForReplay ? replay_input_polls_ : borrowed_polls_;
  }
  std::vector<Id> poll_borrowed(Origin origin, const std::vector<Use>& uses);
  Borrowed take_borrowed(Id id);
  void admit_borrowed(const std::vector<Use>& uses, std::vector<Use> own, OpKind kind);
  void run_op(const std::vector<Use>& uses, OpKind kind, Bytes coming = 0);
  // If the op proves that its step cannot keep the budget, throws an error or keeps it in `overrun_`.
  void close_op();
  // Upper and lower bounds on the peak since the meter's previous reading, and the level at that reading.
  struct Reading {
    Bytes most, surely, before;
  };
  std::optional<Reading> read_peak();
  void note_op_peak();
  void name_temporaries(Recording::Entry& entry, Bytes known_at_start);
  void follow_plan(Recording::Entry& next);
  void make_resident(const std::vector<Use>& uses, const std::function<Bytes()>& reserve);
  void await(const std::vector<Use>& uses);
  void record(Recording::Entry entry);
  void admit_replay_inputs();
  void begin_replay();
  Bytes end_replay();
  void end_pause();
  Bytes headroom(size_t op, const Recording::Entry& next) const;
  size_t expected_ops() const;
  Bytes margin() const;
  void limit_spare(std::optional<Bytes> bytes);
  // Returns false if the buffers do not fit, and that is tolerated.
  bool require_fit(const std::vector<Use>& uses);
  void require_room(Bytes bytes, const std::vector<Use>& uses);
  BudgetError refusal(Bytes needed, const std::string& cause, bool op_has_ended = false) const;
  [[noreturn]] void refuse(BudgetError error);
  std::string host_shortage() const;

  Client& client_;
  Limits limits_;
  Policy policy_;
  Store store_;
  UseTracker uses_{client_, store_};
  Meter meter_{client_, store_, limits_.budget};
  Mover mover_{client_, store_, uses_, meter_, limits_.prefetch};
  StatePolicy state_{client_, store_, uses_, meter_, mover_};
  PlanCache plans_{client_, limits_, policy_};

  std::map<Id, Borrowed> borrowed_;
  PollList borrowed_polls_, replay_input_polls_;  // nothing is added to them while following
  int pauses_ = 0;                                // that have begun and not ended
  bool is_before_op_ = false;                     // whether the current pause serves the next op
  std::optional<Recording::Pause> replay_;        // the one that is being timed
  Bytes level_at_pause_ = 0;
  Bytes level_from_pauses_ = 0;           // by how much pauses have raised the level during this op
  Bytes call_start_ = 0, call_peak_ = 0;  // other bytes, plus all that the step has saved
  Bytes sure_other_ = 0;                  // the least that this op's other bytes can be
  bool closed_ = false;
  bool strict_ = false;   // an unmet budget is an error
  bool ran_out_ = false;  // the device has run out of memory since the last step that succeeded
  bool was_refused_ = false;
  std::optional<BudgetError> overrun_;  // see take_overrun
  Bytes tolerated_ = 0;
  bool has_repeated_a_step_ = false;
  Bytes most_growth_ = 0;  // of any op in the latest step
  Bytes min_budget_so_far_ = 0;
  double gpu_bytes_per_ms_ = 0;   // the GPU's memory bandwidth; 0 until first needed
  Bytes most_host_capacity_ = 0;  // at the end of any step
  std::optional<Bytes> spare_limit_;
  std::shared_ptr<Recording> recording_;
  uint64_t request_signature_ = 0;
  Bytes peak_since_request_ = 0, peak_since_sample_ = 0;
  bool records_samples_ = false;
  std::optional<Following> following_;
  std::optional<Passive> passive_;             // only while following
  std::shared_ptr<CachedPlan> departed_from_;  // the plan whose reference this step departed from
  EndedStep last_;
};

}  // namespace stepkit::budget
