// A stopwatch over CUDA events or the monotonic clock.
#pragma once

#include <chrono>
#include <optional>

#include "cuda/event.h"

namespace stepkit::timing {

// A moment in a queue. On the CPU, that is the moment it is set.
class Mark {
 public:
  void set(cuda::Queue queue) {
    if (queue.device == kCpu) {
      time_ = Clock::now();
    } else {
      event_.record(queue);
    }
    on_cpu_ = queue.device == kCpu;
  }
  bool reached() const { return on_cpu_ || event_.done(); }
  void wait() const {
    if (!on_cpu_) event_.wait();
  }
  // On a GPU, makes later work in `stream` wait.
  void hold_up(cuda::Stream stream) const { event_.hold_up(stream); }
  // Waits for this mark.
  double ms_since(const Mark& start) const {
    if (on_cpu_) return std::chrono::duration<double, std::milli>(time_ - start.time_).count();
    event_.wait();
    return event_.ms_since(start.event_);
  }

 private:
  using Clock = std::chrono::steady_clock;
  bool on_cpu_ = true;
  Clock::time_point time_;
  cuda::Event event_;
};

class Timer {
 public:
  void start(cuda::Queue queue);
  // In the queue where the interval began.
  void stop();
  // These two are about the last complete interval, even while the next is running.
  bool ready() const { return complete_ && stop_.reached(); }
  double ms() const;

 private:
  std::optional<cuda::Queue> running_in_;
  bool complete_ = false;
  Mark next_start_;
  Mark start_;
  Mark stop_;
};

}  // namespace stepkit::timing
