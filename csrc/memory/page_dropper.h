// Keeps a mapped file's pages from piling up in the process's resident memory.
//
// The program can touch them at any time, as when it clips all the gradients in one call, and the system
// reports nothing. So a thread watches how many pages of files are resident.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>

#include "memory/heap.h"

namespace stepkit::memory {

class PageDropper {
 public:
  // Calls `drop` whenever `tolerance` bytes more have become resident.
  PageDropper(std::function<void()> drop, int64_t tolerance)
      : drop_(std::move(drop)), tolerance_(tolerance) {}
  ~PageDropper() {
    tell(stops_);
    thread_.join();
  }

  // Says that pages are about to be touched, so that the thread looks more often for a while.
  void alert() { tell(alerted_); }
  // Does the thread's work now, or waits for it. A program that calls this often cannot get far ahead of a
  // thread that has no core, or that waits for the disk.
  void catch_up() { drop_if_grown(false); }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::microseconds kAlertPause{500}, kIdlePause{5'000}, kAlertTime{200'000};

  void tell(bool& flag) {
    const std::lock_guard lock(mutex_);
    flag = true;
    told_.notify_one();
  }

  // Returns whether the pages had grown. With `finishes`, drops them even if they have not.
  bool drop_if_grown(bool finishes) {
    const std::lock_guard lock(drop_mutex_);
    const int64_t now = resident_memory().of_files;
    const bool has_grown = now > others_ + tolerance_;
    others_ = std::min(others_, now);
    if (has_grown || finishes) {
      drop_();
      // While the program is at work, some of what is left has been touched again already.
      others_ = std::min(resident_memory().of_files, others_ + kLargePage / 4);
    }
    return has_grown;
  }

  void run() {
    bool was_growing = false;
    Clock::time_point alert_until;
    for (std::unique_lock lock(mutex_); !stops_;) {
      const bool was_alerted = std::exchange(alerted_, false);
      lock.unlock();
      was_growing = drop_if_grown(was_growing);
      if (was_growing || was_alerted) alert_until = Clock::now() + kAlertTime;
      lock.lock();
      told_.wait_for(lock, Clock::now() < alert_until ? kAlertPause : kIdlePause,
                     [this] { return stops_ || alerted_; });
    }
  }

  const std::function<void()> drop_;
  const int64_t tolerance_;
  std::mutex drop_mutex_;
  int64_t others_ = resident_memory().of_files;  // the resident pages of other files, such as libraries
  std::mutex mutex_;
  std::condition_variable told_;
  bool stops_ = false, alerted_ = false;
  std::thread thread_{[this] { run(); }};
};

}  // namespace stepkit::memory
