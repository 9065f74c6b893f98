// Waiting for native calls that the program's other threads have under way.
//
// A tensor's own method, such as `weight.add_(1)`, runs without the GIL and without raising any count that
// would show it. While this thread keeps the GIL no such call can start, and a thread whose call has ended
// goes to sleep until it gets the GIL. So once no other thread is running, none is inside such a call.
#pragma once

#include <dlfcn.h>
#include <sys/syscall.h>

#include <chrono>
#include <cstring>
#include <fstream>
#include <set>
#include <string>
#include <thread>
#include <vector>

namespace stepkit::python {

class OtherThreads {
 public:
  // Takes the system's ids of the other Python threads. `bytes` is the size of the memory that they may be
  // working on. A call that lasts far longer than any on that memory could is some other work, such as
  // compressing a file, and is not waited for again.
  void wait_until_still(const std::vector<long>& ids, int64_t bytes) {
    const auto deadline = Clock::now() + std::chrono::milliseconds(50 + bytes / kSlowestBytesPerMs);
    std::set<long> still_busy;
    for (const long id : ids) {
      bool is_busy = is_running(id);
      for (; is_busy && !busy_elsewhere_.count(id) && Clock::now() < deadline; is_busy = is_running(id))
        std::this_thread::sleep_for(std::chrono::microseconds(20));
      if (is_busy) still_busy.insert(id);
    }
    busy_elsewhere_ = std::move(still_busy);
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr int64_t kSlowestBytesPerMs = 50'000;

  // A thread is still at work while it waits for a page, for memory, or for its OpenMP team. The file says
  // "running", or gives the system call's number (-1 in a page fault), and ends with the caller's address.
  static bool is_running(long id) {
    std::string line;
    std::getline(std::ifstream("/proc/self/task/" + std::to_string(id) + "/syscall"), line);
    if (line.empty() || line == "running") return !line.empty();
    for (const long call : {-1, SYS_mmap, SYS_munmap, SYS_mremap, SYS_madvise, SYS_mprotect}) {
      if (std::stol(line) == call) return true;
    }
    const auto caller = reinterpret_cast<void*>(std::stoul(line.substr(line.rfind(' ')), nullptr, 16));
    Dl_info library;
    return dladdr(caller, &library) && std::strstr(library.dli_fname, "libgomp");
  }

  std::set<long> busy_elsewhere_;
};

}  // namespace stepkit::python
