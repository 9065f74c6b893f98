#pragma once

#include "budget/engine/plan_cache.h"
#include "budget/engine/store.h"

namespace stepkit::budget {

// How full the device is, and how full the engine lets it get. That limit, the *ceiling*, is the budget, or
// less where other processes and fragmentation leave less. Only the budget is ever a reason to refuse a step.
class Meter {
 public:
  Meter(Client& client, const Store& store, Bytes budget)
      : client_(client), store_(store), budget_(budget), offered_(budget), learned_(budget) {}

  // Takes the allocator's count, if there is one.
  void read() {
    usage_ = client_.usage();
    peak_since_last_read_ = client_.take_peak();
    if (usage_) note_level(peak_since_last_read_.value_or(usage_->current));
    other_ = usage_ ? std::max<Bytes>(usage_->current - store_.resident_bytes(), 0) : 0;
  }
  const std::optional<Usage>& usage() const { return usage_; }
  const std::optional<Bytes>& peak_since_last_read() const { return peak_since_last_read_; }
  // The memory that is in no buffer, as of the last reading.
  Bytes other() const { return other_; }
  Bytes level() const { return store_.resident_bytes() + other_; }
  Bytes ceiling() const { return std::min(offered_, learned_); }
  // The highest level that this step is known to have reached.
  Bytes reached() const { return reached_; }
  bool has_room(Bytes bytes) const { return level() + bytes <= ceiling(); }

  // Small rises in the allocator's capacity are ignored: it wavers, and each new ceiling costs new plans.
  void begin_step() {
    const Bytes most_before = most_reached_;
    read();
    reached_ = 0, most_reached_ = most_before;  // that reading's peak is from before the step
    const std::optional<Usage>& now = usage_;
    if (!now) return;
    const Bytes usable = now->capacity >= budget_ ? budget_ : now->capacity - drift_of(now->capacity);
    if (now->capacity < offered_ || usable == budget_ || usable > offered_ + offered_ / 16) offered_ = usable;
    // The capacity rises when another process gives memory back, and that process may be why a step ran out.
    least_capacity_ = std::min(least_capacity_, now->capacity);
    if (now->capacity - least_capacity_ > budget_ / 16) learned_ = budget_;
  }

  // Call after a step's first moves. Forgets a peak over the budget, since that dates from before the step.
  void excuse_start() {
    if (reached_ > budget_) client_.take_peak(), reached_ = 0;
  }

  // The step's true peak, with what the engine's own moves took. Nothing if the allocator cannot tell.
  std::optional<Bytes> exact_peak() {
    const std::optional<Bytes> latest = client_.take_peak();
    return latest ? (note_level(*latest), std::optional(reached_)) : std::nullopt;
  }

  // Records a level that the memory in use is known to have reached.
  void note_level(Bytes bytes) {
    most_reached_ = std::max(most_reached_, reached_ = std::max(reached_, bytes));
  }

  // Lowers the ceiling, unless one huge `request` may be at fault: one that passed the ceiling, or that
  // failed far below it. The ceiling is lowered anyway if a planned step failed at the highest level so far.
  void note_out_of_memory(Bytes request, bool had_plan) {
    if (!usage_ || (request > 0 && usage_->current + request > ceiling())) return;
    const bool is_near = reached_ >= ceiling() - ceiling() / 4;
    if (reached_ > ceiling() || !(is_near || (had_plan && reached_ == most_reached_))) return;
    learned_ = std::min(reached_, ceiling() - ceiling() / 32);
    least_capacity_ = usage_->capacity;
  }

 private:
  Client& client_;
  const Store& store_;
  std::optional<Usage> usage_;
  std::optional<Bytes> peak_since_last_read_;
  Bytes other_ = 0;
  Bytes budget_;
  Bytes offered_;      // the ceiling that the allocator's capacity allows
  Bytes learned_;      // the ceiling learned from running out of memory
  Bytes reached_ = 0;  // in this step
  Bytes most_reached_ = 0;
  Bytes least_capacity_ = kUnlimited;  // since the ceiling was last learned
};

}  // namespace stepkit::budget
