// Timestamps on the host and on a GPU, read back without waiting.
#pragma once

#include <chrono>
#include <deque>
#include <map>
#include <memory>

#include "cuda/event.h"

namespace stepkit::timing {

struct Stamp {
  double host_ms = 0;    // since the clock was made
  double device_ms = 0;  // since the first stamp on its GPU
  cuda::Queue queue{kCpu, 0};
  bool read = true;   // false until device_ms is known
  bool valid = true;  // false during graph capture, when the GPU is not doing the work
  cuda::Event event;
};
using StampRef = std::shared_ptr<const Stamp>;

// Not thread-safe.
class Clock {
 public:
  StampRef now(cuda::Queue queue);
  // Reads the stamps that their GPU has passed, oldest first.
  void poll();
  size_t unread() const { return unread_.size(); }
  // Requires unread() > 0.
  StampRef oldest_unread() const { return unread_.front(); }

 private:
  bool cut_off_by_fork() const;

  std::chrono::steady_clock::time_point created_ = std::chrono::steady_clock::now();
  std::deque<std::shared_ptr<Stamp>> unread_;
  std::map<Device, StampRef> anchors_;  // a recent stamp, from which later ones are measured
  int forks_at_first_event_ = -1;
};

// Grows by one in each forked child. It is much quicker to read than the process's id.
int count_forks();

// A small number that no other thread of this process has had.
int thread_number();

// This thread's entry in a map by thread_number(). Past `most` entries, adding one erases the idle ones.
template <class Map, class IsIdle>
auto& thread_entry(Map& map, size_t most, IsIdle is_idle) {
  if (const auto found = map.find(thread_number()); found != map.end()) return found->second;
  if (map.size() > most) {
    for (auto entry = map.begin(); entry != map.end();)
      entry = is_idle(*entry) ? map.erase(entry) : std::next(entry);
  }
  return map[thread_number()];
}

}  // namespace stepkit::timing
