// Moments on the host and on a GPU, read back without waiting.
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
  bool read = true;   // whether device_ms is there yet
  bool valid = true;  // false during graph capture, when the GPU is not doing the work
  cuda::Event event;
};
using StampRef = std::shared_ptr<const Stamp>;

// If not, the time between them is the host's.
inline bool on_one_gpu(const Stamp& start, const Stamp& end) {
  return start.queue.device != kCpu && start.queue.device == end.queue.device;
}

// Not thread-safe.
class Clock {
 public:
  Clock();
  StampRef now(cuda::Queue queue);
  // Reads the stamps that their GPU has passed, oldest first.
  void poll();
  size_t unread() const { return unread_.size(); }
  // There is one.
  StampRef oldest_unread() const { return unread_.front(); }

 private:
  bool cut_off_by_fork() const;

  std::chrono::steady_clock::time_point birth_;
  std::deque<std::shared_ptr<Stamp>> unread_;
  std::map<Device, StampRef> anchors_;
  int forks_at_first_event_ = -1;
};

// A small number that no other thread of this process has had.
int thread_number();

}  // namespace stepkit::timing
