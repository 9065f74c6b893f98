// A minimum cut, by Dinic's algorithm.
#pragma once

#include <limits>
#include <utility>

#include "budget/planner/problem.h"

namespace stepkit::budget {

class MinCut {
 public:
  static constexpr int kSource = 0, kSink = 1;
  static constexpr double kUncuttable = std::numeric_limits<double>::infinity();

  explicit MinCut(int nodes) : first_(static_cast<size_t>(nodes), -1) {}

  // Every path from the source to the sink needs an edge that can be cut.
  void add_edge(int from, int to, double capacity) {
    edges_.push_back({to, std::exchange(first_[from], edges_.count()), capacity});
    edges_.push_back({from, std::exchange(first_[to], edges_.count()), 0});
  }

  void solve() {
    while (find_distances()) saturate_shortest_paths();
  }
  // Valid after `solve`, which finds the minimum cut with the fewest nodes on the source's side.
  bool is_on_source_side(int node) const { return distance_[node] >= 0; }

 private:
  // The reverse of edge `e` is edge `e ^ 1`. `room` is the capacity that the flow has not used.
  struct Edge {
    int to, next;
    double room;
  };

  bool find_distances() {
    distance_.assign(first_.size(), -1);
    distance_[kSource] = 0;
    Table<int> queue{kSource};
    for (int i = 0; i < queue.count(); ++i) {
      for (int e = first_[queue[i]]; e >= 0; e = edges_[e].next) {
        const Edge& edge = edges_[e];
        if (edge.room <= 0 || distance_[edge.to] >= 0) continue;
        distance_[edge.to] = distance_[queue[i]] + 1;
        if (edge.to != kSink) queue.push_back(edge.to);
      }
    }
    return distance_[kSink] >= 0;
  }

  // Accepts a path of any length, so long as each edge leads away from the source or into the sink. A step's
  // layers are nearly separate problems, so this lets one round add flow in all of them.
  void saturate_shortest_paths() {
    Table<int> untried = first_, path;
    for (int node = kSource;;) {
      if (node == kSink) {
        double flow = kUncuttable;
        for (const int e : path) flow = std::min(flow, edges_[e].room);
        for (const int e : path) edges_[e].room -= flow, edges_[e ^ 1].room += flow;
        path.erase(std::find_if(path.begin(), path.end(), [&](int e) { return edges_[e].room <= 0; }),
                   path.end());
      } else {
        int& e = untried[node];
        while (e >= 0 && !leads_on(node, edges_[e])) e = edges_[e].next;
        if (e >= 0) {
          path.push_back(e);
        } else if (path.empty()) {
          return;
        } else {
          distance_[node] = -1;
          path.pop_back();
        }
      }
      node = path.empty() ? kSource : edges_[path.back()].to;
    }
  }

  bool leads_on(int node, const Edge& edge) const {
    return edge.room > 0 && (edge.to == kSink || distance_[edge.to] == distance_[node] + 1);
  }

  Table<Edge> edges_;
  Table<int> first_, distance_;
};

}  // namespace stepkit::budget
