// Proposes small random changes to a choice of what to recompute, for a local search.
#pragma once

#include <cmath>
#include <random>

#include "budget/planner/expansion.h"

namespace stepkit::budget {

class Neighbours {
 public:
  explicit Neighbours(const Dataflow& flow) : flow_(flow) {
    for (const Call& call : flow.trace.calls) {
      for (const int v : call.writes) {
        if (flow.values[v].can_recompute && !flow.values[v].overwritten) open_.push_back(v);
      }
    }
  }

  // The buffers that may be either held or recomputed, in the order in which they are made.
  const Table<int>& open() const { return open_; }

  // Later proposals are changes to `choice`, which `expansion` has just expanded.
  void move_to(Recomputed choice, const Expansion& expansion) {
    choice_ = std::move(choice);
    held_.clear(), replayed_.clear();
    for (int place = 0; place < open_.count(); ++place) {
      const int v = open_[place];
      if (flow_.values[v].is_temporary() && !expansion.is_read_by_replay(v)) {
        choice_[v] = true;  // so that a replay which comes to need it starts from what is held already
      } else {
        (choice_[v] ? replayed_ : held_).push_back(place);
      }
    }
  }

  Recomputed propose() {
    Recomputed choice = choice_;
    const int kind = below(5), place = kind < 3 ? pick(held_, false) : pick(replayed_, true);
    // Holding a buffer may make it pointless to hold those around it.
    for (int i = 0; kind == 4 && i < kReach; ++i) choice[open_[beside(place)]] = true;
    choice[open_[place]] = !choice_[open_[place]];
    // The memory that one buffer frees goes to another, which is anywhere or nearby.
    if (kind < 3) choice[open_[kind < 2 ? pick(replayed_, true) : beside(place)]] ^= 1;
    return choice;
  }

  // A random number above 0, whose mean is 1.
  double exponential() { return -std::log((static_cast<double>(random_()) + 0.5) / 0x1p32); }

 private:
  static constexpr int kReach = 6;

  int below(int count) { return static_cast<int>(random_() % static_cast<unsigned>(count)); }
  int beside(int place) { return std::clamp(place - kReach + below(2 * kReach + 1), 0, open_.count() - 1); }

  // The best of up to three of `places`, by the time that it takes to replay a byte.
  int pick(const Table<int>& places, bool prefers_slow) {
    if (places.empty()) return below(open_.count());
    const auto ms_per_byte = [&](int place) {
      const Dataflow::Node& value = flow_.values[open_[place]];
      return flow_.call(value.maker).ms / static_cast<double>(value.size + 1);
    };
    int best = places[below(places.count())];
    for (int more = below(3); more > 0; --more) {
      const int other = places[below(places.count())];
      if ((ms_per_byte(other) > ms_per_byte(best)) == prefers_slow) best = other;
    }
    return best;
  }

  const Dataflow& flow_;
  Table<int> open_, held_, replayed_;  // the last two are places in the first
  Recomputed choice_;
  std::mt19937 random_;
};

}  // namespace stepkit::budget
