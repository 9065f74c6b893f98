// The course of a step. The decisions to move buffers are in moves.cpp.
#include "swap/engine/engine.h"

#include <algorithm>

#include "core/errors.h"

namespace stepkit::swap {

Engine::Engine(Client& client, Device device, Limits limits, Bytes host_budget)
    : client_(client),
      device_(device),
      limits_(limits),
      ceiling_(limits.budget),
      store_(client, device, host_budget),
      playbook_(client, limits) {}

void Engine::add(Id buffer, Bytes bytes, Origin origin) {
  if (origin == Origin::kBlank && bytes > limits_.budget) throw refusal(bytes, "for one array");
  const Stream stream = client_.current_stream();
  if (origin == Origin::kBorrowed) {
    borrowed_[buffer] = {bytes, stream};
    lent_.add(buffer, bytes);
  } else {
    admit(buffer, bytes, stream, origin == Origin::kResident);
  }
}

void Engine::admit(Id buffer, Bytes bytes, Stream home, bool resident) {
  admitted_.insert(buffer);
  number(store_.add(buffer, bytes, home, resident));
}

void Engine::number(const Buffer& buffer) {
  if (!recording_ || !recording_->complete) return;
  numbers_[buffer.id] = recording_->add_buffer(buffer.bytes);
  ids_.push_back(buffer.id);
}

void Engine::remove(Id id) {
  Buffer* buffer = store_.find(id);
  if (!buffer) {
    borrowed_.erase(id);
    lent_.remove(id);
    return;
  }
  if (const auto numbered = numbers_.find(id); numbered != numbers_.end()) {
    recording_->remove_buffer(numbered->second);
    numbers_.erase(numbered);
  }
  if (buffer->in_use) in_use_.remove(id);
  admitted_.erase(id);
  store_.remove(*buffer);
}

std::optional<Stream> Engine::home_of(Id id) {
  const Buffer* buffer = store_.find(id);
  return buffer ? std::optional(buffer->home) : std::nullopt;
}

void Engine::use(const std::vector<Use>& uses, Occasion occasion, Bytes coming) {
  store_.switch_to(client_.current_stream());
  store_.move_homes_after_fork();
  const bool updates = occasion == Occasion::kUpdate;
  strict_ = !updates && (in_step() || occasion == Occasion::kUse);
  if (updates) settle();
  std::vector<Use> own;
  // Outside a step nothing would settle state again, so it is used where it lies.
  const auto is_own = [&](const Use& use) {
    Buffer* buffer = store_.find(use.buffer);
    return buffer && (!buffer->is_state || (in_step() && (!buffer->at_home || store_.can_arrive(*buffer))));
  };
  std::copy_if(uses.begin(), uses.end(), std::back_inserter(own), is_own);
  if (!own.empty() || in_step() || updates) run_op(own, occasion, coming);
  if (!closed_) admit_borrowed(uses, std::move(own), occasion);
}

void Engine::pin(const std::vector<Use>& uses, Occasion occasion) {
  unpin();
  use(uses, occasion);
  for (const Use& used : uses) pinned_.insert(used.buffer);
}

bool Engine::is_held(Id buffer) { return pinned_.count(buffer) || client_.seems_held(buffer); }

// Each gets an op of its own, because many can come at once, as autocast's copies of the weights do.
void Engine::admit_borrowed(const std::vector<Use>& uses, std::vector<Use> own, Occasion occasion) {
  const std::vector<Id> freed = lent_.poll([&](Id id) {
    return !client_.is_held(id) &&
           std::none_of(uses.begin(), uses.end(), [&](auto& use) { return use.buffer == id; });
  });
  for (auto next = freed.begin(); next != freed.end(); ++next) {
    const Borrowed found = borrowed_.extract(*next).mapped();
    admit(*next, found.bytes, found.home, true);
    own.push_back({*next, true});
    try {
      run_op(own, occasion);
    } catch (...) {
      while (++next != freed.end()) lent_.add(*next, borrowed_.at(*next).bytes);
      throw;
    }
    own.pop_back();
  }
}

void Engine::run_op(const std::vector<Use>& uses, Occasion occasion, Bytes coming) {
  const cuda::Queue queue{device_, store_.stream()};
  const bool is_recorded = recording_ && recording_->complete;
  Recording::Entry entry;
  entry.occasion = occasion;
  entry.signature = is_recorded ? sign(uses) : 0;
  if (is_recorded) entry.called.set(queue);
  if (const std::optional<BudgetError> overrun = close_op(); overrun && strict_) throw *overrun;
  let_go();
  begin_uses(uses);
  if (strict_ && !closed_) require_fit(uses);

  const size_t op = is_recorded ? recording_->entries.size() : 0;
  if (is_recorded && op == 0) recording_->baseline = other_;
  // Until its first buffer a step looks like any other, and planning for the wrong one would wait for the
  // GPU.
  if (is_recorded && !ids_.empty()) {
    advice_.follow(playbook_.match(advice_.play(), op + 1, entry.signature, recording_->baseline),
                   static_cast<int>(op), ids_, recording_->inherited, store_.state());
    // Planning is no part of any op or stall.
    if (advice_.is_new()) entry.called.set(queue);
  }
  store_.take_waited();
  const Bytes resident_before = store_.resident_bytes();
  const bool looks_ahead = occasion != Occasion::kUpdate;
  if (looks_ahead) start_advised_copies();
  for (const Use& use : uses) {
    Buffer& buffer = store_.at(use.buffer);
    advice_.drop(use.buffer);
    if (!buffer.resident) demand(buffer, uses);
  }
  if (!closed_) {
    const Bytes reserve = std::max(coming, headroom(op, entry.signature));
    if (looks_ahead) prefetch_advised(reserve);
    demand_room(0, uses);
    make_room(reserve);
    if (!advice_.play()) guess(occasion, reserve);
  }
  for (const Use& use : uses) store_.await(store_.at(use.buffer));

  entry.copies = store_.take_copies();
  const bool trimmed = store_.trim_heap(limits_.budget);
  const bool waited = store_.take_waited() || trimmed;
  if (!is_recorded) return;
  if (waited || !entry.copies.empty() || store_.resident_bytes() != resident_before) count_other_bytes();
  if (waited) entry.resumed.emplace().set(queue);
  record(std::move(entry));
}

void Engine::begin_uses(const std::vector<Use>& uses) {
  for (const Use& use : uses) {
    Buffer& buffer = store_.at(use.buffer);
    in_use_.add(buffer.id, buffer.bytes);
    store_.begin_use(buffer, use.writes);
  }
}

void Engine::let_go() {
  const auto is_free = [this](Id id) { return !store_.at(id).resident || !is_held(id); };
  for (const Id id : in_use_.poll(is_free)) store_.end_use(store_.at(id));
}

// Before a refusal, in case some that `let_go` passed over are free.
void Engine::let_go_of_all_but(const std::vector<Use>& uses) {
  const auto is_free = [&](Id id) {
    return std::none_of(uses.begin(), uses.end(), [id](const Use& use) { return use.buffer == id; }) &&
           !is_held(id);
  };
  for (const Id id : in_use_.poll(is_free, true)) store_.end_use(store_.at(id));
  begin_uses(uses);
}

void Engine::require_fit(const std::vector<Use>& uses) {
  const auto needed = [this] { return store_.in_use_bytes() + other_; };
  if (needed() > limits_.budget) let_go_of_all_but(uses);
  if (needed() <= limits_.budget) return;
  Bytes held = store_.in_use_bytes();
  for (const Use& use : uses) held -= store_.at(use.buffer).bytes;
  std::string cause =
      other_ ? concat("at once, of which ", size_text(other_), " cannot be swapped") : "in use at once";
  if (held > needed() / 2) {
    cause += concat("; the program still holds ", size_text(held),
                    " of it, perhaps as kept outputs, a key-value cache",
                    store_.state().empty() ? "" : ", views of the weights such as a state_dict has,",
                    " or one large compiled graph");
  } else if (other_ > needed() / 2 && store_.state().empty()) {
    cause += "; to swap weights and their state too, pass model= and optimizer=";
  }
  throw refusal(needed(), cause);
}

void Engine::count_other_bytes() {
  usage_ = client_.usage();
  other_ = usage_ ? std::max<Bytes>(usage_->current - store_.resident_bytes(), 0) : 0;
  if (usage_) ceiling_.note_level(usage_->current);
}

// The allocator does not say how high memory went between two calls, unless that set a new peak. But it went
// no higher than its peak, nor than if nothing had been freed.
std::optional<BudgetError> Engine::close_op() {
  const std::optional<Usage> before = usage_;
  count_other_bytes();
  if (!std::exchange(op_is_open_, false) || !usage_ || !before) return std::nullopt;
  const Bytes unfreed = before->current + usage_->ever_allocated - before->ever_allocated;
  const Bytes most = std::max({std::min(unfreed, usage_->peak), before->current, usage_->current});
  Recording::Entry& entry = recording_->entries.back();
  entry.op.other_bytes = std::max(entry.other_at_start, most - entry.resident);
  const Bytes surely = usage_->peak > before->peak ? most : std::max(before->current, usage_->current);
  entry.doubt = most - surely;
  ceiling_.note_level(surely);
  most_growth_ = std::max(most_growth_, entry.growth());

  // A first step may pass the budget, for it has no way to know. One that repeats it may not.
  const Bytes needed = entry.op.other_bytes + entry.in_use;
  if (!advice_.play() || usage_->peak <= before->peak || needed <= limits_.budget) return std::nullopt;
  return refusal(needed, concat("at once, of which ", size_text(entry.op.other_bytes), " cannot be swapped"));
}

// It leaves out what the program merely still holds, which can vary with garbage collection.
uint64_t Engine::sign(const std::vector<Use>& uses) const {
  uint64_t hash = recording_->entries.empty() ? 0 : recording_->entries.back().signature;
  const auto mix = [&hash](int64_t value) {
    hash = (hash ^ static_cast<uint64_t>(value)) * 0x9e3779b97f4a7c15 + 1;
    hash ^= hash >> 29;
  };
  mix(static_cast<int64_t>(uses.size()));
  for (const Use& use : uses) {
    const int index = numbers_.at(use.buffer), inherited = recording_->inherited;
    mix(index < inherited ? -1 - index : index - inherited);
    mix(2 * recording_->bytes_of(index) + use.writes);
  }
  return hash;
}

void Engine::record(Recording::Entry entry) {
  for (const Watchlist::Item& item : in_use_.close()) {
    (store_.at(item.id).being_written ? entry.op.writes : entry.op.reads).push_back(numbers_.at(item.id));
  }
  entry.resident = store_.resident_bytes();
  entry.alive = store_.alive_bytes();
  entry.in_use = store_.in_use_bytes();
  entry.op.other_bytes = entry.other_at_start = other_;
  recording_->hides_memory |= !usage_ && entry.occasion == Occasion::kRestore;
  recording_->entries.push_back(std::move(entry));
  op_is_open_ = true;
  if (recording_->entries.size() == Recording::kMostOps) {
    recording_->finish({device_, store_.stream()});
    recording_->complete = false;
    advice_.clear();
  }
}

void Engine::begin_step() {
  if (const std::optional<BudgetError> overrun = std::exchange(overrun_, std::nullopt)) throw *overrun;
  if (const std::optional<Usage> usage = client_.usage()) ceiling_.begin_step(usage->capacity);
  playbook_.set_budget(ceiling_.bytes());
  store_.idle().clear_head();
  recording_ = std::make_shared<Recording>();
  for (const Id id : admitted_) number(store_.at(id));
  for (const Id id : store_.state()) store_.at(id).used_in_step = false;
  recording_->inherited = static_cast<int>(ids_.size());
  pressured_ = false;
  most_growth_ = 0;
}

void Engine::end_step(Ending ending, Bytes request) {
  const bool succeeded = ending == Ending::kSuccess;
  // A step that was moving all it could says nothing of how much less would do.
  const bool shows_ceiling = ending == Ending::kOutOfMemory && !ran_out_;
  ran_out_ = ending == Ending::kOutOfMemory || (ran_out_ && !succeeded);
  std::exception_ptr failure;
  try {
    strict_ = false;
    store_.switch_to(client_.current_stream());
    // The optimizer may have stepped by now, and an error must mean that it has not.
    if (std::optional<BudgetError> overrun = close_op(); succeeded) overrun_ = std::move(overrun);
    // Nor does one that asked for more than the ceiling had left.
    if (shows_ceiling && usage_ && (request == 0 || usage_->current + request <= ceiling_.bytes()))
      ceiling_.note_out_of_memory(advice_.play() != nullptr);
    unpin();
    if (succeeded) admit_borrowed({}, {}, Occasion::kSave);
    let_go();
    if (const size_t ops = recording_->entries.size();
        succeeded && advice_.play() && advice_.play()->ops() == ops) {
      advice_.follow(advice_.play(), static_cast<int>(ops), ids_, recording_->inherited, store_.state());
      start_advised_copies();
      prefetch_advised(0);
    }
    if (succeeded && !store_.state().empty()) {
      if (recording_->complete) recording_->begin_leaving({device_, store_.stream()});
      settle();
      send_state_home();
    }
  } catch (...) {
    failure = std::current_exception();
  }
  unpin();
  distrust_state();
  for (auto& copy : store_.take_copies()) {
    if (recording_->complete && !recording_->entries.empty())
      recording_->entries.back().copies.push_back(std::move(copy));
  }
  advice_.clear();
  ids_.clear();
  numbers_.clear();
  op_is_open_ = false;
  const std::shared_ptr<Recording> ended = std::exchange(recording_, nullptr);
  if (ended->complete) ended->finish({device_, store_.stream()});
  ended->complete &= succeeded && !failure;
  last_play_ = playbook_.file(last_ = ended);
  if (failure) std::rethrow_exception(failure);
}

Summary Engine::summarise() {
  playbook_.prepare(*last_play_);
  client_.while_waiting([&] { last_->measure(); });
  return {last_, last_play_->forecast, last_play_->link, store_.host().capacity()};
}

Bytes Engine::close() {
  store_.switch_to(client_.current_stream());
  const Bytes left_at_home = store_.close();
  closed_ = true;
  return left_at_home;
}

BudgetError Engine::refusal(Bytes needed, const std::string& cause) const {
  return {
      concat("at least ", size_text(needed), " is needed ", cause, " (budget: ", size_text(limits_.budget),
             "). Raise the budget; later work may need more than these ", needed, " bytes"),
      needed};
}

std::string Engine::host_shortage() const {
  const HostMemory& host = store_.host();
  if (host.budget() < kUnlimited) return concat("host_budget holds only ", size_text(host.budget()));
  return concat("the host is close to its memory limit with ", size_text(host.capacity()),
                " pinned, and no host_budget allows more");
}

}  // namespace stepkit::swap
