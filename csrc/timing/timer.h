// A stopwatch over CUDA events or the monotonic clock.
#pragma once

#include <chrono>
#include <optional>
#include <stdexcept>

#include "cuda/event.h"

namespace stepkit::timing {

// A point in time: a CUDA event on a GPU, or a clock reading on the CPU.
class Mark {
 public:
  void set(cuda::Queue queue) {
    time_ = Clock::now();
    if (queue.device != kCpu) event_.record(queue);
    on_cpu_ = queue.device == kCpu;
  }
  bool is_on_cpu() const { return on_cpu_; }
  bool reached() const { return on_cpu_ || event_.done(); }
  void wait() const {
    if (!on_cpu_) event_.wait();
  }
  // On a GPU, makes later work in `stream` wait for this mark.
  void block_stream(cuda::Stream stream) const { event_.block_stream(stream); }
  // Waits for this mark.
  double ms_since(const Mark& start) const {
    if (on_cpu_) return host_ms_since(start);
    event_.wait();
    return event_.ms_since(start.event_);
  }
  // The time between the host's setting of the two marks.
  double host_ms_since(const Mark& start) const {
    return std::chrono::duration<double, std::milli>(time_ - start.time_).count();
  }

 private:
  using Clock = std::chrono::steady_clock;
  bool on_cpu_ = true;
  Clock::time_point time_;
  cuda::Event event_;
};

class Timer {
 public:
  void start(cuda::Queue queue) {
    next_start_.set(queue);
    running_in_ = queue;
  }
  void stop() {
    if (!running_in_) throw std::runtime_error("Timer.stop: the timer is not running; call start() first");
    stop_.set(*running_in_);
    std::swap(start_, next_start_);
    running_in_.reset();
    complete_ = true;
  }
  // Both describe the last complete interval, even while the next is running.
  bool ready() const { return complete_ && stop_.reached(); }
  double ms() const {
    if (!complete_)
      throw std::runtime_error("Timer.ms: nothing has been timed yet; call start() and stop() first");
    return stop_.ms_since(start_);
  }

 private:
  std::optional<cuda::Queue> running_in_;
  bool complete_ = false;
  Mark next_start_, start_, stop_;
};

}  // namespace stepkit::timing
