#include "budget/planner/schedule.h"

#include <queue>
#include <set>
#include <utility>

namespace stepkit::budget {
namespace {

template <class Key>
using Earliest = std::priority_queue<std::pair<Key, int>, std::vector<std::pair<Key, int>>, std::greater<>>;

// Walks the ops with a clock. A buffer is released only when its room is wanted, and fetched early only if
// the slack shows that every op until its use can still be made to fit.
class Scheduler {
 public:
  Scheduler(const Problem& problem, Selection& selection, Pace pace)
      : problem_(problem), slack_(selection.slack()), pace_(pace), resident_(problem.persistent_bytes) {
    ahead_until_.resize(problem.ms.size());
    list_trips(selection.choice());
  }

  Schedule run() {
    if (ahead_ > problem_.limits.prefetch) return {};
    for (position_ = 0; position_ <= problem_.wrap; ++position_) {
      ahead_ -= ahead_until_[position_];
      open_trips();
      if (!pace_.just_in_time) copy_out_until(kForever);
      ready_ = now_;
      close_trips();
      if (pace_.may_stall) prefetch(true);
      const Bytes needed = problem_.allocated[position_] + problem_.other[position_];
      make_room(needed, true);
      prefetch(false);
      copy_out_until(op_end());
      if (position_ == problem_.wrap) break;
      now_ = op_end();
      resident_ += problem_.allocated[position_] - problem_.freed[position_];
    }
    // Only tails that stay absent across the wrap are left.
    while (!leaving_.empty()) release_one(true);
    return finish();
  }

 private:
  // One write of a buffer to the host. Later trips share it until the buffer changes.
  struct Copy {
    int buffer;
    Bytes size;
    int wanted_after;
    int wanted_until;
    int trip = -1;  // of the trips that share this copy, the latest whose gap has begun
    double end = -1;
    size_t action = 0;
    bool used = false;
  };

  enum class Progress { kNotOpen, kLeaving, kAbsent, kFetched, kOver };

  // A buffer's round trip to the host during one chosen gap.
  struct Trip {
    const Gap* gap;
    int before;  // past the wrap for a tail that stays absent
    int copy;    // -1 if the host already has the buffer
    Progress progress = Progress::kNotOpen;
    double fetched_at = 0;
  };

  void list_trips(const Choice& choice) {
    struct Host {
      bool good_at_start = false;
      int written = -2;
      int copy = -1;
    };
    Table<Host> hosts;
    for (int g = 0; g < choice.count(); ++g) {
      if (!choice[g]) continue;
      const Gap& gap = problem_.gaps[g];
      const bool crosses = gap.twin >= 0 && choice[gap.twin];
      if (gap.buffer >= hosts.count()) hosts.resize(static_cast<size_t>(gap.buffer) + 1);
      Host& host = hosts[gap.buffer];
      Trip trip{&gap, crosses ? problem_.next_use(gap) : gap.before, -1};
      if (crosses && gap.is_head()) {
        host.good_at_start = true;
        trip.progress = Progress::kAbsent;
        resident_ -= gap.size;
        absent_.emplace(trip.before, trips_.count());
        absent_at_start_.insert(gap.buffer);
      } else if (gap.before - gap.after < 2 && !crosses) {
        continue;
      } else {
        if (!gap.constant && !(host.good_at_start && gap.written < 0)) {
          if (std::exchange(host.written, gap.written) != gap.written) {
            host.copy = copies_.count();
            copies_.push_back({gap.buffer, gap.size, gap.after, 0});
            unready_.emplace(gap.written + 1, host.copy);
          }
          copies_[trip.copy = host.copy].wanted_until = trip.before;
        }
        unopened_.emplace(gap.after + 1, trips_.count());
      }
      if (gap.is_tail() && !crosses) {
        ahead_ += gap.size;
        ahead_until_[problem_.gaps[gap.twin].before] += gap.size;
      }
      unclosed_.emplace(trip.before, trips_.count());
      trips_.push_back(trip);
    }
  }

  double op_end() const { return std::max(now_, ready_) + problem_.ms[position_]; }
  void emit(Action::Kind kind, int buffer) { actions_.push_back({kind, buffer, position_}); }

  void open_trips() {
    for (; !unready_.empty() && unready_.top().first == position_; unready_.pop()) {
      unsent_.emplace(copies_[unready_.top().second].wanted_after, unready_.top().second);
    }
    for (; !unopened_.empty() && unopened_.top().first == position_; unopened_.pop()) {
      const int t = unopened_.top().second;
      Trip& trip = trips_[t];
      trip.progress = Progress::kLeaving;
      leaving_.emplace(trip.before, t);
      if (trip.copy >= 0) copies_[trip.copy].trip = t;
      const double end = trip.copy < 0 ? 0 : copies_[trip.copy].end;
      if (end >= 0) copying_.emplace(end, t);
    }
  }

  // Brings back what this op uses.
  void close_trips() {
    std::vector<int> missing;
    for (; !unclosed_.empty() && unclosed_.top().first == position_; unclosed_.pop()) {
      const int t = unclosed_.top().second;
      if (trips_[t].progress == Progress::kLeaving) stop_leaving(t);
      if (trips_[t].progress == Progress::kAbsent) missing.push_back(t);
      ready_ = std::max(ready_, trips_[t].fetched_at);
    }
    for (const int t : missing) {
      make_room(trips_[t].gap->size + problem_.other[position_], true);
      ready_ = std::max(ready_, copy_in(trips_[t]));
    }
  }

  void stop_leaving(int t) {
    trips_[t].progress = Progress::kOver;
    leaving_.erase({trips_[t].before, t});
  }

  void copy_out(Copy& copy) {
    copy.end = out_free_ = std::max(out_free_, now_) + problem_.link.out_ms(copy.size);
    copy.action = actions_.size();
    emit(Action::kCopyOut, copy.buffer);
    if (copy.trip >= 0) copying_.emplace(copy.end, copy.trip);
  }

  void copy_out_until(double horizon) {
    for (; !unsent_.empty() && out_free_ < horizon; unsent_.pop()) {
      Copy& copy = copies_[unsent_.top().second];
      if (copy.end < 0 && position_ < copy.wanted_until) copy_out(copy);
    }
  }

  double copy_in(Trip& trip) {
    emit(Action::kCopyIn, trip.gap->buffer);
    resident_ += trip.gap->size;
    trip.progress = Progress::kFetched;
    copying_ms_ += problem_.link.in_ms(trip.gap->size);
    return trip.fetched_at = in_free_ = std::max(in_free_, now_) + problem_.link.in_ms(trip.gap->size);
  }

  // Returns whether a buffer was released. Without `may_wait`, releases only a buffer whose copy ends before
  // this op could start anyway.
  bool release_one(bool may_wait) {
    while (true) {
      for (; !copying_.empty() && copying_.top().first <= std::max(now_, ready_); copying_.pop()) {
        copied_.emplace(-trips_[copying_.top().second].before, copying_.top().second);
      }
      int t;
      if (!copied_.empty()) {
        t = copied_.top().second;
        copied_.pop();
      } else if (!may_wait || leaving_.empty()) {
        return false;
      } else if (!copying_.empty()) {
        t = copying_.top().second;
        copying_.pop();
      } else {
        copy_out(copies_[trips_[leaving_.rbegin()->second].copy]);
        continue;
      }
      Trip& trip = trips_[t];
      if (trip.progress != Progress::kLeaving) continue;
      if (trip.copy >= 0) {
        Copy& copy = copies_[trip.copy];
        copy.used = true;
        copy_out_until(copy.end);
        now_ = std::max(now_, copy.end);
      }
      emit(Action::kRelease, trip.gap->buffer);
      resident_ -= trip.gap->size;
      stop_leaving(t);
      trip.progress = Progress::kAbsent;
      if (trip.before <= problem_.wrap) absent_.emplace(trip.before, t);
      return true;
    }
  }

  bool make_room(Bytes bytes, bool may_wait) {
    while (resident_ + bytes > problem_.limits.budget) {
      if (!release_one(may_wait)) return false;
    }
    return true;
  }

  bool has_slack(const Trip& trip) const { return slack_.least(position_, trip.before) >= trip.gap->size; }
  void take_slack(const Trip& trip) { slack_.add(position_, trip.before, -trip.gap->size); }

  void prefetch(bool may_wait) {
    while (!absent_.empty()) {
      const int t = absent_.top().second;
      Trip& trip = trips_[t];
      if (trip.progress != Progress::kAbsent) {
        absent_.pop();
        continue;
      }
      if ((pace_.just_in_time || may_wait) && in_free_ >= op_end()) return;
      // A buffer that is needed sooner, and has not left yet, gets the room first.
      if (!leaving_.empty() && leaving_.begin()->first <= trip.before) {
        const int sooner = leaving_.begin()->second;
        if (!has_slack(trips_[sooner])) return;
        take_slack(trips_[sooner]);
        stop_leaving(sooner);
        continue;
      }
      const Bytes size = trip.gap->size;
      const Bytes reserved = problem_.other[position_] + (may_wait ? 0 : problem_.allocated[position_]);
      if (ahead_ + size > problem_.limits.prefetch || !has_slack(trip)) return;
      if (!make_room(size + reserved, may_wait)) return;
      take_slack(trip);
      ahead_ += size;
      ahead_until_[trip.before] += size;
      copy_in(trip);
    }
  }

  Schedule finish() {
    Schedule result{{}, std::max({now_, out_free_, in_free_}), copying_ms_};
    for (const Copy& copy : copies_) {
      if (copy.used) result.copying_ms += problem_.link.out_ms(copy.size);
      if (!copy.used && copy.end >= 0) actions_[copy.action].buffer = -1;
    }
    std::copy_if(actions_.begin(), actions_.end(), std::back_inserter(result.plan.actions),
                 [](const Action& action) { return action.buffer >= 0; });
    for (const int buffer : problem_.persistent) {
      if (!absent_at_start_.count(buffer)) result.plan.resident_at_start.push_back(buffer);
    }
    return result;
  }

  const Problem& problem_;
  Slack& slack_;
  Pace pace_;
  Table<Trip> trips_;
  Table<Copy> copies_;
  std::set<int> absent_at_start_;
  std::vector<Action> actions_;

  Earliest<int> unready_;  // copies that await their buffer's last write
  Earliest<int> unsent_;   // copies, the most urgent first
  // Trips, by progress. A heap may still list a trip that has since moved on.
  Earliest<int> unopened_;
  Earliest<int> unclosed_;
  std::set<std::pair<int, int>> leaving_;  // by next use
  Earliest<double> copying_;
  Earliest<int> copied_;  // by next use, latest first
  Earliest<int> absent_;

  int position_ = 0;
  double now_ = 0;
  double ready_ = 0;  // when this op's buffers will have arrived
  double out_free_ = 0;
  double in_free_ = 0;
  double copying_ms_ = 0;
  Bytes resident_;
  Bytes ahead_ = 0;           // prefetched and not yet used
  Table<Bytes> ahead_until_;  // the bytes of ahead_, by the position of their use
};

}  // namespace

Schedule schedule(const Problem& problem, Selection selection, Pace pace) {
  return Scheduler(problem, selection, pace).run();
}

}  // namespace stepkit::budget
