#include "budget/engine/plan_cache.h"

#include <algorithm>
#include <cstdlib>
#include <tuple>
#include <utility>

#include "budget/engine/scaling.h"

namespace stepkit::budget {
namespace {

constexpr size_t kMostPlans = 32, kEnoughToScaleFrom = 3;
constexpr int kMostScaledInStep = 3;

// Whether the cached step's first `op + 1` ops match those of a step whose op number `op` is `entry`.
bool begins_with(const CachedPlan& cached, size_t op, const Recording::Entry& entry) {
  const std::vector<Recording::Entry>& entries = cached.recording->entries;
  return op < entries.size() && entries[op].signature == entry.signature && entries[op].has_calls_of(entry);
}

// Like `begins_with`, but ignores which buffers the ops use, and their sizes.
bool begins_like(const CachedPlan& cached, size_t op, const Recording::Entry& entry) {
  const std::vector<Recording::Entry>& entries = cached.recording->entries;
  return op < entries.size() && entries[op].pattern == entry.pattern && entries[op].has_calls_of(entry);
}

// Updates `stretch` before the op `next`. Backward saves nothing, so it keeps its forward pass's stretch.
void note_stretch(CachedPlan& scaled, const Recording& step, const Recording::Entry& next) {
  constexpr size_t kLatestOps = 16;
  const size_t op = step.entries.size(), earlier = op - std::min(op, kLatestOps);
  if (op == 0 || next.kind != OpKind::kSave) return;
  const Bytes saved = next.saved_so_far - step.entries[earlier].saved_so_far,
              expected = scaled.expected_saved[op] - scaled.expected_saved[earlier];
  if (expected > 0)
    scaled.stretch = std::max(static_cast<double>(saved) / static_cast<double>(expected), 1.0);
}

void note_growth(CachedPlan& cached, const Recording& run) {
  cached.growth.resize(run.entries.size());
  for (size_t op = 0; op < cached.growth.size(); ++op)
    cached.growth[op] = std::max(cached.growth[op], run.entries[op].growth());
  cached.growth_ahead.assign(run.entries.size(), 0);
  for (size_t next = run.entries.size(); next-- > 1;) {
    const Bytes own = run.entries[next - 1].kind == OpKind::kUpdate ? 0 : cached.growth[next - 1];
    cached.growth_ahead[next - 1] = std::max(own, cached.growth_ahead[next]);
  }
}

bool fits(const Recording& recording, Bytes budget) {
  return std::all_of(recording.entries.begin(), recording.entries.end(),
                     [budget](auto& entry) { return entry.alive + entry.other_bytes <= budget; });
}

std::shared_ptr<CachedPlan> entry_for(const std::shared_ptr<Recording>& recording, Bytes budget) {
  auto cached = std::make_shared<CachedPlan>(CachedPlan{recording});
  cached->fits = fits(*recording, budget);
  note_growth(*cached, *recording);
  return cached;
}

}  // namespace

std::shared_ptr<CachedPlan> PlanCache::match(const std::shared_ptr<CachedPlan>& current,
                                             const Recording& step, const Recording::Entry& next) {
  const size_t op = step.entries.size();
  if (current && current->is_scaled()) return scale(current, step, next);
  if (current && begins_with(*current, op, next)) return current;
  // A kind that fits is preferred, so that nothing moves while the step may be of that kind. With
  // recomputing, which has to be prepared from the start, a kind that has recurred is preferred to one seen
  // only once.
  const auto distance = [&](const CachedPlan& cached) {
    // A first step has no gradients or optimizer state yet, and nothing else tells it from the later ones.
    const Bytes apart = std::abs(cached.recording->baseline - step.baseline) +
                        std::abs(cached.recording->inherited_bytes - step.inherited_bytes);
    return std::tuple(apart / (drift_of(limits_.budget) + 1), !cached.fits,
                      policy_.may_recompute && cached.runs < 2);
  };
  std::shared_ptr<CachedPlan> best;
  for (const std::shared_ptr<CachedPlan>& cached : plans_) {
    if (begins_with(*cached, op, next) && (!best || distance(*cached) < distance(*best))) best = cached;
  }
  if (best) prepare(*best);
  return best ? best : scale(nullptr, step, next);
}

// The recorded steps that differ from this one, and from each other, only in their sizes.
std::vector<const CachedPlan*> PlanCache::of_same_pattern(size_t op, const Recording::Entry& next,
                                                          const Recording& step) const {
  std::vector<const CachedPlan*> found;
  for (const std::shared_ptr<CachedPlan>& cached : plans_) {
    const Recording& other = *cached->recording;
    if (!begins_like(*cached, op, next) || other.entries[op].saved_so_far == 0 ||
        other.inherited != step.inherited || other.has_calls() != policy_.may_recompute)
      continue;
    const Recording* const first = found.empty() ? &other : found[0]->recording.get();
    if (first->entries.size() == other.entries.size() &&
        begins_like(*cached, other.entries.size() - 1, first->entries.back()))
      found.push_back(cached.get());
  }
  return found;
}

// Keeps a scaled plan while it predicts the saved bytes well enough, and otherwise tries to make a new one.
std::shared_ptr<CachedPlan> PlanCache::scale(const std::shared_ptr<CachedPlan>& current,
                                             const Recording& step, const Recording::Entry& next) {
  const size_t op = step.entries.size();
  const bool is_spent = scaled_in_step_ >= kMostScaledInStep;
  if (current && begins_like(*current, op, next)) {
    const Bytes expected = current->expected_saved[op], excess = next.saved_so_far - expected;
    const Bytes slack = drift_of(limits_.budget) / 4;
    note_stretch(*current, step, next);
    if (is_spent || (excess <= expected / 50 + slack && -excess <= expected / 10 + slack)) return current;
  }
  std::vector<Recording*> known;
  if (!is_spent && next.saved_so_far > 0) {
    for (const CachedPlan* cached : of_same_pattern(op, next, step)) known.push_back(cached->recording.get());
  }
  if (known.empty()) return nullptr;
  ++scaled_in_step_;
  const auto made = std::make_shared<CachedPlan>();
  ScaledStep scaled{};
  client_.while_waiting([&] { scaled = scale_step(known, op, next.saved_so_far, step.baseline); });
  for (const std::shared_ptr<CachedPlan>& cached : plans_) {
    if (cached->recording.get() == scaled.nearest) made->recording = cached->recording;
  }
  made->fits = scaled.peak <= limits_.budget;
  // Sizes that depend on the data, as a mixture of experts has, scatter around the scaled ones. A plan that
  // may swap has the margin for that.
  for (size_t k = 0; !policy_.may_swap && !made->fits && k < scaled.growth.size(); ++k)
    scaled.trace.ops[k].other_bytes += scaled.growth[k] / 8, scaled.growth[k] += scaled.growth[k] / 8;
  made->growth = std::move(scaled.growth);
  made->expected_saved = std::move(scaled.saved_so_far);
  note_stretch(*made, step, next);
  const KeptState state(*made->recording, client_);
  client_.while_waiting(
      [&] { make_forecast(*made, std::move(scaled.trace), scaled.nearest->measure(), state); });
  return made;
}

// Logging calls takes a little time, so it is done only for a plan that recomputes or that will be made from
// this step. Where steps never repeat, logging is tried ever more rarely.
bool PlanCache::wants_calls(const CachedPlan* current, const Recording& step) const {
  constexpr int64_t kPatience = 8;
  if (!policy_.may_recompute || (new_patterns_ > kPatience && !is_power_of_two(new_patterns_))) return false;
  if (!current || current->calls) return true;
  const size_t op = step.entries.size() - 1;
  if (current->is_scaled())
    return !current->fits || of_same_pattern(op, step.entries[op], step).size() < kEnoughToScaleFrom;
  const auto needs_calls = [&](const std::shared_ptr<CachedPlan>& cached) {
    const bool replays = cached->calls || (!cached->forecast && cached->needed_calls);
    return !cached->fits && cached->runs >= 2 && begins_with(*cached, op, step.entries[op]) &&
           starts_near(*cached, step.baseline) &&
           (replays || lacks_calls(*cached) || is_power_of_two(cached->runs + 1));
  };
  return current->runs < 2 || std::any_of(plans_.begin(), plans_.end(), needs_calls);
}

bool PlanCache::has_other_kind_beginning_as(const Recording& step, const CachedPlan& current) const {
  return std::any_of(plans_.begin(), plans_.end(), [&](const std::shared_ptr<CachedPlan>& cached) {
    return cached.get() != &current && (cached->runs >= 2 || !cached->fits) &&
           begins_with(*cached, step.entries.size() - 1, step.entries.back()) &&
           starts_near(*cached, step.baseline);
  });
}

std::shared_ptr<CachedPlan> PlanCache::insert(const std::shared_ptr<Recording>& recording) {
  const size_t count = recording->entries.size();
  if (!recording->complete || recording->has_departed_passively || count == 0)
    return entry_for(recording, limits_.budget);
  const Recording::Entry& last = recording->entries.back();
  const auto is_like = [&](const auto& cached) {
    return cached->ops() == count && begins_like(*cached, count - 1, last);
  };
  new_patterns_ = std::any_of(plans_.begin(), plans_.end(), is_like) ? 0 : new_patterns_ + 1;
  const auto found =
      std::find_if(plans_.begin(), plans_.end(), [&](const std::shared_ptr<CachedPlan>& cached) {
        return cached->ops() == count && begins_with(*cached, count - 1, last) &&
               cached->recording->inherited == recording->inherited &&
               starts_near(*cached, recording->baseline);
      });
  if (found == plans_.end()) return add(entry_for(recording, limits_.budget)), plans_.front();
  std::rotate(plans_.begin(), found, found + 1);
  const std::shared_ptr<CachedPlan> repeated = plans_.front();
  const int64_t runs = ++repeated->runs;
  const std::shared_ptr<Recording>& planned = repeated->recording;
  if (planned->has_calls()) recording->earlier = planned;
  if (is_power_of_two(runs) || (recording->calls && !planned->has_calls())) {
    plans_.front() = entry_for(recording, limits_.budget);
    plans_.front()->runs = runs, plans_.front()->followed = repeated->followed;
    plans_.front()->replayed_share = repeated->replayed_share;
    plans_.front()->needed_calls = repeated->needed_calls;
    if (repeated->forecast && repeated->forecast->timeline.recomputed_bytes == recording->recomputed_bytes)
      plans_.front()->recorded_replayed_share = repeated->replayed_share;
    if (runs > 2) plans_.front()->earlier_work_ms = latest_work_ms(*repeated);
    if (!policy_.may_swap && repeated->forecast && !repeated->refusal) plans_.front()->replaced = repeated;
  }
  if (runs > 2) {
    plans_.front()->growth = repeated->growth;
    if (!recording->was_passive) note_growth(*plans_.front(), *recording);
  }
  return repeated;
}

// Adds a kind, and drops the least recently seen ones to make room. A dropped kind that comes back enlarges
// the cache, or else lengths that take turns would never get plans of their own. The cache does not grow
// where the heap must stay within the CPU's budget and plans may swap, since scaled plans are enough there.
void PlanCache::add(std::shared_ptr<CachedPlan> cached) {
  const auto signature = [](const CachedPlan& each) { return each.recording->entries.back().signature; };
  const bool may_grow = !policy_.is_on_cpu || !policy_.may_swap || limits_.budget < kLeastBudgetForHeap;
  if (may_grow && std::count(evicted_.begin(), evicted_.end(), signature(*cached)))
    returned_ops_ += cached->ops();
  plans_.insert(plans_.begin(), std::move(cached));
  size_t kept = 0, ops = 0;
  for (; kept < std::min(plans_.size(), kMostPlans); ++kept) {
    ops += plans_[kept]->ops();
    if (ops > most_cached_ops(limits_.budget) + returned_ops_ && kept > kEnoughToScaleFrom) break;
  }
  for (size_t i = kept; i < plans_.size(); ++i) evicted_.push_back(signature(*plans_[i]));
  while (evicted_.size() > kMostPlans) evicted_.pop_front();
  plans_.resize(kept);
}

void PlanCache::set_budget(Bytes budget) {
  if (std::exchange(limits_.budget, budget) == budget) return;
  for (const std::shared_ptr<CachedPlan>& cached : plans_) {
    cached->fits = fits(*cached->recording, budget);
    cached->forecast = nullptr, cached->replaced = nullptr, cached->reference = nullptr;
  }
}

bool PlanCache::starts_near(const CachedPlan& cached, Bytes baseline) const {
  return std::abs(cached.recording->baseline - baseline) <= drift_of(limits_.budget);
}

Bytes PlanCache::growth_at(size_t op, const Recording::Entry& next, Bytes baseline) const {
  Bytes most = 0;
  for (const std::shared_ptr<CachedPlan>& cached : plans_) {
    if (begins_with(*cached, op, next) && starts_near(*cached, baseline))
      most = std::max(most, cached->growth[op]);
  }
  return most;
}

std::optional<Bytes> PlanCache::expected_growth(size_t op, const Recording::Entry& next) const {
  std::optional<Bytes> least;
  for (const std::shared_ptr<CachedPlan>& cached : plans_) {
    if (op >= cached->ops() || cached->recording->entries[op].pattern != next.pattern) continue;
    const auto saved_then = static_cast<double>(cached->recording->entries[op].saved_so_far);
    const double scale =
        saved_then > 0 ? std::max(static_cast<double>(next.saved_so_far) / saved_then, 1.0) : 1;
    const double growth = std::min(scale * static_cast<double>(cached->growth_ahead[op]), double{kUnlimited});
    least = std::min(least.value_or(kUnlimited), static_cast<Bytes>(growth));
  }
  return least;
}

}  // namespace stepkit::budget
