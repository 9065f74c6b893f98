// Sizes are constant, linear or quadratic in a batch's length. So a line through a shorter and a longer step
// gives each size exactly or a little too high. Outside the known lengths the line is a guess, and on-demand
// swapping makes up for any shortfall.
#include "budget/engine/scaling.h"

#include <cmath>

namespace stepkit::budget {
namespace {

bool have_same_shape(const Measured& a, const Measured& b) {
  return a.trace.sizes.size() == b.trace.sizes.size() && a.trace.persistent == b.trace.persistent &&
         (!a.calls ||
          (b.calls && a.calls->sources == b.calls->sources && a.calls->values == b.calls->values));
}

Bytes to_bytes(double amount) {
  return static_cast<Bytes>(std::clamp(amount, 0.0, double{kUnlimited >> 20}));
}

}  // namespace

ScaledStep scale_step(const std::vector<Recording*>& known, size_t op, Bytes saved_so_far, Bytes baseline) {
  const auto x = static_cast<double>(saved_so_far);
  const auto x_of = [&](const Recording* step) {
    return static_cast<double>(step->entries[op].saved_so_far);
  };
  const auto distance = [&](const Recording* step) { return std::abs(x_of(step) - x); };
  // A run's first step finds no gradients, so it is unlike the rest wherever they are kept.
  const auto is_usable = [&](const Recording* step) {
    return std::abs(step->baseline - known[0]->baseline) <= std::max(step->baseline, known[0]->baseline) / 8;
  };
  Recording* nearest = known[0];
  for (Recording* step : known)
    nearest = is_usable(step) && distance(step) < distance(nearest) ? step : nearest;
  const Measured& near = nearest->measure();
  // The line's second point is the nearest step on the other side of `x`, or else the farthest step, which
  // magnifies noise least.
  const auto rank = [&](const Recording* step) {
    const bool is_opposite = (x_of(step) - x) * (x_of(nearest) - x) <= 0;
    return std::pair(!is_opposite, is_opposite ? distance(step) : -distance(step));
  };
  Recording* second = nullptr;
  for (Recording* step : known) {
    const bool is_apart = std::abs(x_of(step) - x_of(nearest)) > distance(nearest) / 4;
    if (is_usable(step) && is_apart && (!second || rank(step) < rank(second)) &&
        have_same_shape(near, step->measure()))
      second = step;
  }
  const Recording& farther = second ? *second : *nearest;
  const Trace& far = second ? second->measure().trace : near.trace;
  const double ratio = x / x_of(nearest),
               share = second ? (x - x_of(nearest)) / (x_of(second) - x_of(nearest)) : 0;
  // With only one known step, an amount that may be constant is never scaled down.
  const auto scaled = [&](Bytes a, Bytes b, bool may_be_constant) {
    const auto own = static_cast<double>(a);
    if (!second) return to_bytes(own * (may_be_constant ? std::max(ratio, 1.0) : ratio));
    return to_bytes(std::max(own + share * static_cast<double>(b - a), own * std::min(ratio * ratio, 1.0)));
  };
  const auto other = [&](Bytes a, Bytes b) {
    const Bytes above = a - nearest->baseline;
    return above <= 0 ? std::max<Bytes>(baseline + above, 0)
                      : baseline + scaled(above, b - farther.baseline, true);
  };

  ScaledStep step{nearest, near.trace, {}, {}};
  Trace& trace = step.trace;
  for (auto b = static_cast<size_t>(nearest->inherited); b < trace.sizes.size(); ++b)
    trace.sizes[b] = scaled(trace.sizes[b], far.sizes[b], false);
  for (size_t c = 0; c < trace.calls.size(); ++c) {
    trace.calls[c].ms *= ratio;
    trace.calls[c].other_bytes = scaled(trace.calls[c].other_bytes, far.calls[c].other_bytes, true);
  }
  Bytes inherited = 0;
  for (size_t b = 0; b < static_cast<size_t>(nearest->inherited); ++b) inherited += trace.sizes[b];
  for (size_t k = 0; k < trace.ops.size(); ++k) {
    const Recording::Entry &a = nearest->entries[k], &b = farther.entries[k];
    Op& made = trace.ops[k];
    made.ms *= ratio;
    made.other_bytes = other(a.other_bytes, b.other_bytes);
    made.other_at_start = std::min(made.other_bytes, other(a.other_at_start, b.other_at_start));
    step.growth.push_back(std::min(scaled(a.growth(), b.growth(), true),
                                   second ? made.other_bytes - made.other_at_start : kUnlimited));
    step.saved_so_far.push_back(scaled(a.saved_so_far, b.saved_so_far, false));
    const Bytes alive =
        inherited + scaled(std::max<Bytes>(a.alive - inherited, 0), b.alive - inherited, false);
    step.peak = std::max(step.peak, alive + made.other_bytes);
  }
  return step;
}

}  // namespace stepkit::budget
