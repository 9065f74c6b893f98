#include "budget/engine/recording.h"

#include <unordered_set>

namespace stepkit::budget {
namespace {

// In a step with more phases, as with checkpoints of its own, the rest are timed as one phase.
constexpr size_t kMostPhases = 8;

ByKind by_kind(const Recording::Entry& entry) {
  ByKind all = entry.resident_by_kind;
  Bytes rest = entry.other_bytes;
  for (size_t kind = 0; kind < all.size(); ++kind) {
    const Bytes bytes = std::min(entry.other_by_kind[kind], rest);
    all[kind] += bytes;
    rest -= bytes;
  }
  return all;
}

const timing::Mark& start_of(const Recording::Entry& entry) {
  return entry.resumed ? *entry.resumed : entry.called;
}

// The op's time up to `until`, without its first `pauses` pauses, which all come before that mark.
double own_ms(const Recording::Entry& entry, const timing::Mark& until, size_t pauses, const MarkTimes& times,
              bool with_waits) {
  double ms = times.between(start_of(entry), until, with_waits);
  for (size_t i = 0; i < pauses; ++i)
    ms -= times.between(entry.pauses[i].began, entry.pauses[i].ended, with_waits);
  return std::max(ms, 0.0);
}

// Adds an op's pauses to the timeline, after the op. Returns when the last one ends.
double measure_pauses(const Recording::Entry& entry, double start_ms, const MarkTimes& times,
                      Measured& result) {
  Timeline& timeline = result.timeline;
  for (const Recording::Pause& pause : entry.pauses) {
    const double stall = pause.resumed ? times.between(pause.began, *pause.resumed) : 0;
    Timeline::Work work = pause.work;
    work.start_ms = start_ms + stall;
    work.end_ms = start_ms =
        work.start_ms + times.between(pause.resumed ? *pause.resumed : pause.began, pause.ended);
    timeline.stall_ms += stall;
    (pause.is_replay ? timeline.recompute_ms : result.planning_ms) += work.end_ms - work.start_ms;
    if (pause.is_replay) timeline.replays.push_back(work);
  }
  return start_ms;
}

}  // namespace

void Recording::add_buffer(Id id, Bytes bytes, bool is_state) {
  if (!complete) return;
  numbers[id] = static_cast<int>(ids.size());
  ids.push_back(id);
  lives_.push_back({bytes, SIZE_MAX, entries.size(), is_state});
}

void Recording::remove_buffer(Id id) {
  if (const auto found = numbers.extract(id))
    lives_[static_cast<size_t>(found.mapped())].ended_before = entries.size();
}

void Recording::note_freed(const std::vector<Id>& borrowed) {
  if (!complete || requests.empty()) return;
  for (const Id id : borrowed) requests.back().freed.push_back(place_of(id));
}

Recording::Place Recording::place_of(Id id) const {
  const auto end = ids.begin() + inherited, found = std::lower_bound(ids.begin(), end, id);
  if (found != end && *found == id) return {true, found - ids.begin()};
  return {false, id - first_new_id.value_or(0)};
}

Id Recording::id_at(Place place) const {
  if (!place.is_inherited) return place.count + first_new_id.value_or(0);
  return place.count < inherited ? ids[static_cast<size_t>(place.count)] : -1;
}

void Recording::begin_following(std::shared_ptr<Recording> earlier_run) {
  reference = std::move(earlier_run);
  if (!began_) began_ = std::move(entries[0].called);
  entries.reserve(reference->entries.size());
  for (size_t i = 0; i < entries.size(); ++i) {
    count_untimed(entries[i].copies);
    entries[i] = {static_cast<const Figures&>(reference->entries[i])};
  }
  has_uncounted_growth = reference->has_uncounted_growth;
  op_is_open = false;
}

void Recording::end_following(cuda::Queue queue, size_t kept_requests, Bytes excess) {
  const auto first = reference->requests.begin();
  requests.assign(first, first + static_cast<ptrdiff_t>(kept_requests));
  // The step may not have reached the last request's polls, so only buffers that it has admitted are kept.
  if (!requests.empty()) {
    std::vector<Place>& freed = requests.back().freed;
    freed.erase(
        std::remove_if(freed.begin(), freed.end(), [&](Place at) { return !numbers.count(id_at(at)); }),
        freed.end());
  }
  followed_ops_ = entries.size();
  followed_excess_ = excess;
  if (excess != 0) {
    for (Entry& entry : entries) {
      for (Bytes* level : {&entry.other_bytes, &entry.other_at_start, &entry.replay_peak})
        *level = std::max<Bytes>(*level + excess, 0);
    }
  }
  entries.back().called.set(queue);
  op_is_open = true;
}

void Recording::follow_op(cuda::Queue queue) {
  const Figures& known = reference->entries.at(entries.size());
  const bool turns =
      phase_starts_.empty() || (known.kind != OpKind::kUse && known.kind != phase_starts_.back().kind);
  if (turns && queue.device != kCpu && phase_starts_.size() < kMostPhases)
    phase_starts_.emplace_back(PhaseStart{entries.size(), known.kind}).mark.set(queue);
  entries.push_back({known});
}

void Recording::take_buffers_of_reference() {
  for (size_t number = lives_.size(); number < reference->lives_.size(); ++number)
    ids.push_back(-1), lives_.push_back({reference->lives_[number].bytes, 0});
}

void Recording::take_ops_of_reference(size_t ops) {
  for (size_t op = entries.size(); op < ops; ++op)
    entries.push_back({static_cast<const Figures&>(reference->entries[op])});
  saved_so_far = entries.back().saved_so_far;
  if (was_passive) std::copy(reference->lives_.begin(), reference->lives_.end(), lives_.begin());
}

bool Recording::has_moves() const {
  return std::any_of(requests.begin(), requests.end(),
                     [](const Request& each) { return !each.moves.empty(); });
}

void Recording::count_untimed(const std::vector<std::shared_ptr<Copy>>& copies) {
  for (const std::shared_ptr<Copy>& copy : copies) moved_bytes += copy->outward ? copy->bytes : 0;
}

// Buffers that are still in use from earlier ops are left out, since they can vary with garbage collection.
uint64_t Recording::signature_of(const std::vector<Use>& uses) const {
  const auto mix = [](uint64_t hash, int64_t value) { return mix_hash(hash + 1, value); };
  uint64_t hash = mix(entries.empty() ? 0 : entries.back().signature, static_cast<int64_t>(uses.size()));
  for (const Use& use : uses) {
    const int number = numbers.at(use.buffer);
    hash = mix(hash, number < inherited ? -1 - number : number - inherited);
    hash = mix(hash, 2 * lives_[static_cast<size_t>(number)].bytes + use.writes);
  }
  return hash;
}

uint64_t Recording::pattern_of(const std::vector<Use>& uses, OpKind kind) const {
  const uint64_t before = entries.empty() ? 0 : entries.back().pattern;
  return mix_hash(before + 1, 4 * static_cast<int64_t>(uses.size()) + static_cast<int64_t>(kind));
}

Peaks Recording::peaks() const {
  if (final_peaks) return *final_peaks;
  Peaks most;
  for (const Entry& entry : entries) {
    most.peak = std::max({most.peak, entry.resident + entry.other_bytes, entry.replay_peak});
    most.unswapped = std::max(most.unswapped, entry.alive + entry.other_bytes);
    most.min_budget = std::max(most.min_budget, entry.least_needed());
  }
  most.peak = exact_peak.value_or(most.peak);
  return most;
}

std::vector<Temporary> Recording::temporaries_of(const Entry& entry) const {
  if (!entry.temporaries) return {};
  std::vector<Temporary> all = *entry.temporaries;
  Bytes unnamed = entry.other_bytes - sum_of(entry.other_by_kind);
  Bytes kept_since = baseline - sum_of(entries.front().other_by_kind);
  for (const Temporary& each : all) {
    unnamed -= each.bytes;
    if (each.role == Temporary::kEarlier) kept_since -= each.bytes;
  }
  if (const Bytes bytes = std::min(unnamed, kept_since); bytes > 0)
    all.push_back({Temporary::kEarlier, nullptr, bytes});
  return all;
}

MarkTimes Recording::read_marks() const {
  std::vector<const timing::Mark*> marks{&ended_};
  if (leaving_) marks.push_back(&*leaving_);
  for (const Entry& entry : entries) {
    marks.push_back(&entry.called);
    if (entry.resumed) marks.push_back(&*entry.resumed);
    for (const Pause& pause : entry.pauses) {
      marks.insert(marks.end(), {&pause.began, &pause.ended});
      if (pause.resumed) marks.push_back(&*pause.resumed);
    }
  }
  for (size_t c = 0; calls && c < calls->calls.size(); ++c) {
    for (const Moment& moment : calls->calls[c].moments) marks.push_back(&moment.mark);
  }
  return MarkTimes(std::move(marks));
}

// The followed ops were not timed one by one. Their whole time is shared out as the reference's was.
void Recording::measure_followed(Measured& result) const {
  const Measured& known = reference->measure();
  const std::vector<Timeline::Work>& ops = known.timeline.ops;
  const double until_ms = followed_ops_ < ops.size() ? ops[followed_ops_].start_ms : ops.back().end_ms;
  Timeline& timeline = result.timeline;
  const MarkTimes times;
  timeline.total_ms = times.between(*began_, entries[followed_ops_ - 1].called);
  for (size_t i = 0; i <= phase_starts_.size(); ++i) {
    const bool is_last = i == phase_starts_.size();
    const timing::Mark &from = i ? phase_starts_[i - 1].mark : *began_,
                       &to = is_last ? entries[followed_ops_ - 1].called : phase_starts_[i].mark;
    result.phases.push_back({i ? phase_starts_[i - 1].op : 0, is_last ? followed_ops_ : phase_starts_[i].op,
                             times.between(from, to), to.host_ms_since(from)});
  }
  const double scale = until_ms > known.planning_ms ? timeline.total_ms / (until_ms - known.planning_ms) : 0;
  const auto moved = [&](auto span) {
    for (double* ms : {&span.start_ms, &span.end_ms}) *ms = scale * std::max(*ms - known.planning_ms, 0.0);
    return span;
  };
  for (size_t i = 0; i < followed_ops_; ++i) {
    Op& op = result.trace.ops.emplace_back(known.trace.ops[i]);
    op.ms *= scale;
    op.other_bytes = entries[i].other_bytes, op.other_at_start = entries[i].other_at_start;
    timeline.ops.push_back(moved(ops[i]));
    timeline.ops[i].bytes = entries[i].resident + op.other_bytes;
    timeline.ops[i].unswapped_bytes = entries[i].alive + op.other_bytes;
  }
  for (const Timeline::Work& replay : known.timeline.replays) {
    if (replay.start_ms >= until_ms) break;
    Timeline::Work& own = timeline.replays.emplace_back(moved(replay));
    own.bytes += followed_excess_;
    timeline.recompute_ms += own.end_ms - own.start_ms;
  }
  for (const Timeline::Transfer& copy : known.timeline.copies) {
    if (copy.start_ms < until_ms) timeline.copies.push_back(moved(copy));
  }
  const double stall_ms = std::max(known.timeline.stall_ms - known.leaving_ms, 0.0);
  if (until_ms > 0)
    timeline.stall_ms = scale * stall_ms * until_ms / (known.timeline.total_ms - known.leaving_ms);
}

void Recording::measure_calls(Measured& result, const MarkTimes& times) {
  Trace& trace = result.trace;
  const Measured* const before = earlier ? &earlier->measure() : nullptr;
  if (calls) {
    std::vector<double> start_ms{0};
    for (size_t op = 0; op < trace.ops.size(); ++op)
      start_ms.push_back(start_ms.back() + trace.ops[op].ms -
                         (result.waits_ms.empty() ? 0 : result.waits_ms[op]));
    const auto work_ms = [&](const Moment& moment) {
      const auto op = static_cast<size_t>(moment.op);
      if (op < followed_ops_) return start_ms[op];
      return start_ms[op] +
             own_ms(entries[op], moment.mark, static_cast<size_t>(moment.pauses), times, false);
    };
    result.calls = std::make_shared<CallIndex>(add_calls(*calls, ids, work_ms, trace));
    result.was_logged = true;
    const CallIndex* const known = before ? before->calls.get() : nullptr;
    for (size_t c = 0; known && c < std::min(trace.calls.size(), known->sources.size()); ++c) {
      const auto source = static_cast<size_t>(known->sources[c]);
      if (result.calls->sources[c] != known->sources[c] || result.calls->keys[source] != known->keys[source])
        break;
      Call& own = trace.calls[c];
      const double earlier_ms = before->trace.calls[c].ms;
      own.ms = static_cast<size_t>(own.op) < followed_ops_ ? earlier_ms : std::min(own.ms, earlier_ms);
    }
  } else if (before && earlier->lives_.size() == lives_.size()) {
    const std::vector<Bytes>& sizes = before->trace.sizes;
    trace.sizes.insert(trace.sizes.end(), sizes.begin() + static_cast<ptrdiff_t>(lives_.size()), sizes.end());
    trace.calls = before->trace.calls;
    trace.overwritten = before->trace.overwritten;
    result.calls = before->calls;
  }
}

const Measured& Recording::measure() {
  if (measured_) return *measured_;
  Measured result{};
  Timeline& timeline = result.timeline;
  result.trace.ops.reserve(entries.size()), timeline.ops.reserve(entries.size());
  timeline.moved_bytes = moved_bytes, timeline.recomputed_bytes = recomputed_bytes;
  if (followed_ops_ > 0) measure_followed(result);
  Bytes sure_peak = followed_ops_ > 0 && reference->measure().timeline.peak_is_exact ? peaks().peak : 0;
  const bool has_waits = followed_ops_ == 0 && !ended_.is_on_cpu();
  const MarkTimes times = has_waits ? read_marks() : MarkTimes();
  std::vector<size_t> used_until(lives_.size());
  for (size_t i = 0; i < entries.size(); ++i) {
    const Entry& entry = entries[i];
    for (const std::shared_ptr<Copy>& copy : entry.copies) {
      if (!copy->wait()) continue;
      const double start = timeline.total_ms + times.between(entry.called, copy->started);
      const double ms = times.between(copy->started, copy->ended);
      timeline.copies.push_back({copy->outward, start, start + ms, copy->bytes});
      timeline.moved_bytes += copy->outward ? copy->bytes : 0;
      if (copy->outward && wrote_new_pages) continue;
      result.traffic.bytes[copy->outward] += static_cast<double>(copy->bytes);
      result.traffic.ms[copy->outward] += ms;
    }
    if (i + 1 >= followed_ops_) {
      const double stall = entry.resumed ? times.between(entry.called, *entry.resumed) : 0;
      const timing::Mark& end = i + 1 < entries.size() ? entries[i + 1].called
                                : leaving_             ? *leaving_
                                                       : ended_;
      const double start = timeline.total_ms + stall,
                   ms = own_ms(entry, end, entry.pauses.size(), times, true);
      if (has_waits)
        result.waits_ms.push_back(ms - std::min(own_ms(entry, end, entry.pauses.size(), times, false), ms));
      if (i >= followed_ops_) {
        result.trace.ops.push_back({0, entry.reads, entry.writes, entry.other_bytes, entry.other_at_start});
        timeline.ops.push_back({start, start, entry.resident + entry.other_bytes,
                                entry.alive + entry.other_bytes, by_kind(entry)});
      }
      result.trace.ops[i].ms += ms;
      timeline.ops[i].end_ms += ms;
      timeline.stall_ms += stall;
      timeline.total_ms = measure_pauses(entry, start + ms, times, result);
    }
    const Op& op = result.trace.ops[i];
    const bool leads_to_save = i + 1 < entries.size() && entries[i + 1].kind == OpKind::kSave;
    result.forward_ms += leads_to_save ? op.ms : 0;

    op.for_each_buffer([&](int buffer) { used_until[static_cast<size_t>(buffer)] = i + 1; });
    sure_peak = std::max(sure_peak, timeline.ops[i].bytes - entry.uncertainty);
    for (const Pause& pause : entry.pauses)
      sure_peak = std::max(sure_peak, pause.work.bytes - pause.uncertainty);
  }
  const Peaks most = peaks();
  timeline.peak_bytes = most.peak;
  timeline.unswapped_peak_bytes = most.unswapped;
  timeline.min_budget = most.min_budget;
  result.leaving_ms = leaving_ ? times.between(*leaving_, ended_) : 0;
  timeline.total_ms += result.leaving_ms;
  timeline.stall_ms += result.leaving_ms;
  timeline.peak_is_exact = exact_peak || sure_peak == timeline.peak_bytes;
  std::unordered_set<Id> held;
  for (size_t v = 0; calls && v < calls->values.size(); ++v) {
    if (calls->values[v].is_replay_input) held.insert(calls->values[v].buffer);
  }
  // A trace has no way to say that a buffer lingers after its last use, other than to call it persistent.
  for (size_t i = 0; i < lives_.size(); ++i) {
    result.trace.sizes.push_back(lives_[i].bytes);
    const size_t end = lives_[i].ended_before;
    const bool lingers = end > used_until[i] && (end == SIZE_MAX || !held.count(ids[i]));
    if (static_cast<int>(i) < inherited || lingers) result.trace.persistent.push_back(static_cast<int>(i));
  }
  measure_calls(result, times);
  calls = nullptr, earlier = nullptr, reference = nullptr;
  began_.reset(), phase_starts_.clear();
  // Only the figures are still needed, and the events go back to their pool.
  for (Entry& entry : entries) entry = {static_cast<const Figures&>(entry)};
  return measured_.emplace(std::move(result));
}

}  // namespace stepkit::budget
