#include "timing/timer.h"

#include <stdexcept>

namespace stepkit::timing {

void Timer::start(cuda::Queue queue) {
  next_start_.set(queue);
  running_in_ = queue;
}

void Timer::stop() {
  if (!running_in_) throw std::runtime_error("Timer.stop: the timer is not running; call start() first");
  stop_.set(*running_in_);
  std::swap(start_, next_start_);
  running_in_.reset();
  complete_ = true;
}

double Timer::ms() const {
  if (!complete_)
    throw std::runtime_error("Timer.ms: nothing has been timed yet; call start() and stop() first");
  return stop_.ms_since(start_);
}

}  // namespace stepkit::timing
