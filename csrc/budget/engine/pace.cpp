#include "budget/engine/pace.h"

namespace stepkit::budget {
namespace {

constexpr size_t kMostFollowedRuns = 3;
// Until a step has been followed, this share of the waits is expected to stay. Guessing too little costs a
// few more replays, and guessing too much stalls the step.
constexpr double kGuessedShareOfWaits = 0.15;
// A kind of step that is not followed within this many runs is always recorded, so it keeps all its waits.
constexpr int64_t kRunsUntilFollowed = 16;

// What a timeline spends on replays and stalls, from the start of one op to that of another.
double ms_outside_ops(const Timeline& timeline, size_t first, size_t end) {
  double ms = (end < timeline.ops.size() ? timeline.ops[end].start_ms : timeline.total_ms) -
              (first > 0 ? timeline.ops[first].start_ms : 0);
  for (size_t op = first; op < end; ++op) ms -= timeline.ops[op].end_ms - timeline.ops[op].start_ms;
  return ms;
}

}  // namespace

void FollowedRuns::add(const std::shared_ptr<const Forecast>& forecast, std::shared_ptr<Recording> run) {
  if (std::exchange(forecast_, forecast) != forecast) runs_.clear();
  if (runs_.size() == kMostFollowedRuns) runs_.erase(runs_.begin());
  runs_.push_back(std::move(run));
}

void FollowedRuns::set_pace(Trace& trace, const std::vector<double>& waits_ms, int64_t runs) const {
  const auto keep_waits = [&](size_t first, size_t end, double share) {
    for (size_t op = first; op < end; ++op) trace.ops[op].ms -= (1 - share) * waits_ms[op];
  };
  if (runs_.empty())
    return keep_waits(0, trace.ops.size(), runs < kRunsUntilFollowed ? kGuessedShareOfWaits : 1);

  std::vector<const Measured*> by_time;
  for (const std::shared_ptr<Recording>& run : runs_) by_time.push_back(&run->measure());
  std::sort(by_time.begin(), by_time.end(),
            [](auto* a, auto* b) { return a->timeline.total_ms < b->timeline.total_ms; });
  for (const Phase& phase : by_time[(by_time.size() - 1) / 2]->phases) {
    double recorded_ms = 0, waited_ms = 0;
    for (size_t op = phase.first_op; op < phase.end_op; ++op)
      recorded_ms += trace.ops[op].ms, waited_ms += waits_ms[op];
    // What a phase took beyond the host's own time was not spent waiting for the host. It may have been a
    // stall that was not foreseen, which must not be taken for time in which to hide more copies.
    const double followed_ms =
        std::min(phase.ms - ms_outside_ops(forecast_->timeline, phase.first_op, phase.end_op), phase.host_ms);
    if (waited_ms > 0)
      keep_waits(phase.first_op, phase.end_op,
                 std::clamp(1 - (recorded_ms - followed_ms) / waited_ms, 0.0, 1.0));
  }
}

}  // namespace stepkit::budget
