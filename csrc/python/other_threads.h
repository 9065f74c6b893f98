// Finds the native calls that the program's other threads have under way on some objects.
//
// A tensor's own method, such as `weight.add_(1)`, runs without the GIL and without raising any count that
// would show it. While this thread keeps the GIL no such call can start, and a thread whose call has ended
// goes to sleep until it gets the GIL. So short calls are waited for. A long call has its arguments'
// addresses on its thread's stack, which is searched as a conservative garbage collector does: it may find
// too much, but is safe.
#pragma once

#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

#include "core/array.h"

namespace stepkit::python {

class OtherThread {
 public:
  // `id` is the system's, and `handle` is what threading.get_ident gives. A call on the CPU's tensors may
  // sleep until its OpenMP team has finished, so there the thread `may_have_team`.
  OtherThread(long id, unsigned long handle, bool may_have_team)
      : id_(id), handle_(handle), may_have_team_(may_have_team) {}

  // Whether the thread is in a long call that may be using one of these addresses, which are sorted.
  bool may_be_using(const std::vector<Address>& addresses) const {
    // The limit is on the thread's CPU time, so a thread that the system has descheduled is waited for.
    constexpr int64_t kShortCallNs = 500'000;
    const int64_t start = busy_ns();
    for (; is_running(); std::this_thread::sleep_for(std::chrono::microseconds(20))) {
      if (busy_ns() - start > kShortCallNs || is_waiting_for_team_) return has_on_stack(addresses);
    }
    return false;
  }

  // Waits until the thread's call has ended, or for about a second.
  void wait_for_call() const {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
    while (is_running() && std::chrono::steady_clock::now() < deadline)
      std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  // Whether the thread takes no CPU time in the next quarter of a second. Where the system hides what a
  // thread sleeps for, that tells an idle one from one that waits for its team.
  bool stays_asleep() const {
    if (is_running()) return false;
    const int64_t start = busy_ns();
    std::this_thread::sleep_for(std::chrono::milliseconds(250));
    return busy_ns() == start && !is_running();
  }

 private:
  int64_t busy_ns() const {
    timespec time{};
    clock_gettime(static_cast<clockid_t>(~static_cast<unsigned long>(id_) << 3 | 6), &time);  // its CPU clock
    return time.tv_sec * 1'000'000'000 + time.tv_nsec;
  }

  std::string first_line_of(const char* file) const {
    std::string line;
    std::getline(std::ifstream("/proc/self/task/" + std::to_string(id_) + "/" + file), line);
    return line;
  }

  // For where the `syscall` file cannot be read, as under gVisor or after a change of user. In the `stat`
  // file, the thread's state follows its name in parentheses. A thread that has ended has no file.
  // Nothing says what a sleeping thread waits for, so it is taken to wait for its team.
  bool may_be_running() const {
    const std::string line = first_line_of("stat");
    const size_t name_end = line.rfind(") ");
    if (name_end == line.npos) return false;
    return line[name_end + 2] == 'R' || line[name_end + 2] == 'D' || (is_waiting_for_team_ = may_have_team_);
  }

  // A thread is still at work while it waits for a page, for memory, or for its OpenMP team. Its `syscall`
  // file says "running", or gives the system call's number (-1 in a page fault), and ends with the caller's
  // address.
  bool is_running() const {
    const std::string line = first_line_of("syscall");
    if (line.empty()) return may_be_running();
    if (line == "running") return true;
    for (const long call : {-1, SYS_mmap, SYS_munmap, SYS_mremap, SYS_madvise, SYS_mprotect}) {
      if (std::stol(line) == call) return true;
    }
    const auto caller = reinterpret_cast<void*>(std::stoul(line.substr(line.rfind(' ')), nullptr, 16));
    Dl_info library;
    return is_waiting_for_team_ = dladdr(caller, &library) && std::strstr(library.dli_fname, "libgomp");
  }

  // The other thread may be writing to its stack meanwhile, which the sanitizers would report.
  __attribute__((no_sanitize("address", "thread"))) bool has_on_stack(
      const std::vector<Address>& addresses) const {
    constexpr size_t kMostBytes = 512 << 10;
    pthread_attr_t attributes;
    if (pthread_getattr_np(handle_, &attributes) != 0) return true;
    void* lowest = nullptr;
    size_t bytes = 0;
    pthread_attr_getstack(&attributes, &lowest, &bytes);
    pthread_attr_destroy(&attributes);
    const auto page = static_cast<Address>(sysconf(_SC_PAGESIZE));
    const Address base = (reinterpret_cast<Address>(lowest) + bytes) / page * page;
    Address first = base - std::min(bytes, kMostBytes) / page * page + page;
    // The far end of the main thread's stack need not be mapped, and msync fails for such a range.
    while (first < base && msync(reinterpret_cast<void*>(first), base - first, MS_ASYNC) != 0) first += page;
    for (Address at = first; at < base; at += sizeof(Address)) {
      const Address word = *reinterpret_cast<const volatile Address*>(at);
      if (word >= addresses.front() && std::binary_search(addresses.begin(), addresses.end(), word))
        return true;
    }
    return first == base;
  }

  long id_;
  pthread_t handle_;
  bool may_have_team_;
  mutable bool is_waiting_for_team_ = false;
};

}  // namespace stepkit::python
