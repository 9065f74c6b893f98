// An op's excess bytes must leave before the op and return after it. Counting only the buffers that were last
// written from some op j on, or that are needed again by some op m, gives a least time from j to the op
// and from the op to m. The bound is the longest path through those times and the ops' own.
#include <algorithm>

#include "budget/planner/problem.h"

namespace stepkit::budget {
namespace {

// j and m are grouped into bins, to keep ops * bins near kMostWork. A short trace gets a bin for each op.
constexpr int kMostWork = 4'000'000;
constexpr int kFewestBins = 32;

}  // namespace

double lower_bound_ms(const Problem& problem) {
  const int wrap = problem.wrap;
  if (problem.fits) return problem.start_ms[wrap];
  const int width = 1 + wrap / std::max(kFewestBins, kMostWork / wrap), bins = 1 + wrap / width;

  std::vector<const Gap*> opening, closing;
  for (const Gap& gap : problem.gaps) {
    if (gap.before - gap.after > 1) opening.push_back(&gap);
  }
  closing = opening;
  std::sort(opening.begin(), opening.end(), [](auto* a, auto* b) { return a->after < b->after; });
  std::sort(closing.begin(), closing.end(), [](auto* a, auto* b) { return a->before < b->before; });
  Table<Bytes> by_write(static_cast<size_t>(bins)), by_use(static_cast<size_t>(bins));
  // Counted outside the bins: a buffer not yet written in this repetition can be absent without a copy out,
  // and a buffer in its tail needs no copy in before the wrap.
  Bytes unwritten = 0, unneeded = 0;
  const auto count = [&](const Gap& gap, Bytes bytes) {
    (gap.written < 0 ? unwritten : by_write[gap.written / width]) += bytes;
    (gap.is_tail() ? unneeded : by_use[gap.before / width]) += bytes;
  };

  Table<double> start(problem.ms.size());
  double bound = 0;
  auto opens = opening.begin(), closes = closing.begin();
  for (int k = 0; k < wrap; ++k) {
    for (; opens != opening.end() && (*opens)->after < k; ++opens) count(**opens, (*opens)->size);
    for (; closes != closing.end() && (*closes)->before <= k; ++closes) count(**closes, -(*closes)->size);
    const Bytes excess = problem.excess[k];

    Bytes leaving = excess - unwritten;
    for (int bin = 0; leaving > 0; leaving -= by_write[bin++]) {
      const int j = bin * width;
      start[k] = std::max(start[k], start[j] + problem.ms[j] + problem.link.out_ms(leaving));
    }
    const double end = start[k] + problem.ms[k];
    Bytes returning = excess - unneeded;
    for (int bin = bins - 1; returning > 0; returning -= by_use[bin--]) {
      const int m = std::min((bin + 1) * width, wrap) - 1;
      start[m] = std::max(start[m], end + problem.link.in_ms(returning));
    }
    start[k + 1] = std::max(start[k + 1], end);

    // Persistent buffers make their round trip at some time in each repetition, but not during this op.
    const double round_trip =
        std::max(problem.link.in_ms(excess), problem.link.out_ms(excess - problem.idle_constant[k]));
    bound = std::max(bound, problem.ms[k] + round_trip);
  }
  return std::max(bound, start[wrap]);
}

}  // namespace stepkit::budget
