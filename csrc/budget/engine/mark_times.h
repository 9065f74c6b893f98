// The times between a step's marks, with or without a GPU's waits for the host. Recording slows the host, so
// a recorded step has waits that later steps will not have.
#pragma once

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "timing/timer.h"

namespace stepkit::budget {

class MarkTimes {
 public:
  // Queries the marks on each call of `between`, and finds no waits.
  MarkTimes() = default;

  // Reads a GPU's marks, once each. The host sets a mark just after it has launched the work before it. So if
  // the GPU had passed the previous mark by then, it has been waiting since. The two clocks are aligned at
  // the mark that the GPU passed soonest after it was set.
  explicit MarkTimes(std::vector<const timing::Mark*> marks) {
    const auto is_earlier = [](auto* a, auto* b) { return a->host_ms_since(*b) < 0; };
    std::stable_sort(marks.begin(), marks.end(), is_earlier);
    const timing::Mark& origin = *marks.at(0);
    origin.wait();
    double least_lag = 0, waited = 0, latest = 0;
    for (const timing::Mark* mark : marks)
      least_lag =
          std::min(least_lag, (read_[mark].passed = mark->ms_since(origin)) - mark->host_ms_since(origin));
    for (const timing::Mark* mark : marks) {
      read_[mark].waited = waited += std::max(mark->host_ms_since(origin) + least_lag - latest, 0.0);
      latest = std::max(latest, read_[mark].passed);
    }
  }

  // Marks in different streams need not be in order.
  double between(const timing::Mark& from, const timing::Mark& to, bool with_waits = true) const {
    const auto first = read_.find(&from), last = read_.find(&to);
    if (first == read_.end() || last == read_.end()) return from.wait(), std::max(to.ms_since(from), 0.0);
    const double waited = with_waits ? 0 : last->second.waited - first->second.waited;
    return std::max(last->second.passed - first->second.passed - waited, 0.0);
  }

 private:
  struct Times {
    double passed, waited;  // since the first mark
  };
  std::unordered_map<const timing::Mark*, Times> read_;
};

}  // namespace stepkit::budget
