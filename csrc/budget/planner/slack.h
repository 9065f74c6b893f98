#pragma once

#include <algorithm>

#include "budget/planner/problem.h"

namespace stepkit::budget {

// The bytes to spare at each position: a segment tree with addition and minimum over half-open ranges.
class Slack {
 public:
  explicit Slack(const Table<Bytes>& values) {
    while (leaves_ < values.count() + 2) leaves_ *= 2;
    nodes_.assign(static_cast<size_t>(2 * leaves_), kUnlimited);
    std::copy(values.begin(), values.end(), nodes_.begin() + leaves_ + 1);
    for (int node = leaves_ - 1; node > 0; --node) {
      nodes_[node] = 0;
      lift(node);
    }
  }

  void add(int from, int until, Bytes amount) {
    if (from >= until) return;
    int left = leaves_ + from, right = leaves_ + until + 1;
    for (; (left ^ right) != 1; lift(left /= 2), lift(right /= 2)) {
      if (left % 2 == 0) nodes_[left + 1] += amount;
      if (right % 2 == 1) nodes_[right - 1] += amount;
    }
    while ((left /= 2) > 0) lift(left);
  }

  Bytes least(int from, int until) const {
    if (from >= until) return kUnlimited;
    int left = leaves_ + from, right = leaves_ + until + 1;
    Bytes on_left = 4 * kUnlimited, on_right = on_left;
    for (; (left ^ right) != 1; on_left += nodes_[left /= 2], on_right += nodes_[right /= 2]) {
      if (left % 2 == 0) on_left = std::min(on_left, nodes_[left + 1]);
      if (right % 2 == 1) on_right = std::min(on_right, nodes_[right - 1]);
    }
    Bytes found = std::min(on_left, on_right);
    while ((left /= 2) > 0) found += nodes_[left];
    return found;
  }

 private:
  // Restores the invariant that a node holds its range's minimum minus its parent's minimum. The leaves at
  // both ends are sentinels.
  void lift(int node) {
    const Bytes lower = std::min(nodes_[2 * node], nodes_[2 * node + 1]);
    nodes_[2 * node] -= lower;
    nodes_[2 * node + 1] -= lower;
    nodes_[node] += lower;
  }

  int leaves_ = 2;
  Table<Bytes> nodes_;
};

}  // namespace stepkit::budget
