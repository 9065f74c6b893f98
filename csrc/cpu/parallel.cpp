#include "cpu/parallel.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

namespace stepkit::cpu {
namespace {

constexpr int64_t kBytesForOpenMp = 256 << 10;
constexpr int64_t kBytesPerNewThread = 4 << 20;
constexpr size_t kLongestRun = 16;

// Linux marks a process that has forked and not yet called exec, in the ninth field of its stat file.
bool started_by_fork() {
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  std::string skipped;
  for (int field = 3; field < 9; ++field) fields >> skipped;
  unsigned long flags = 0;
  fields >> flags;
  constexpr unsigned long kForkedWithoutExec = 0x40;
  return flags & kForkedWithoutExec;
}

// After a fork, libgomp waits forever for threads that exist only in the parent. That holds even if the
// parent used OpenMP through PyTorch alone and this module is first imported in the child.
std::atomic<bool> forked = started_by_fork();
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

std::atomic<int> chosen_threads = 0;

// The functions that GCC compiles `omp parallel` to. LLVM's and Intel's libraries have them too.
struct OpenMp {
  void (*run_team)(void (*work)(void*), void* argument, unsigned threads, unsigned flags);
  int (*max_threads)();
};

std::optional<OpenMp> find_openmp(void* library) {
  const OpenMp found{reinterpret_cast<decltype(OpenMp::run_team)>(dlsym(library, "GOMP_parallel")),
                     reinterpret_cast<decltype(OpenMp::max_threads)>(dlsym(library, "omp_get_max_threads"))};
  return found.run_team && found.max_threads ? std::optional(found) : std::nullopt;
}

// The module is not linked to OpenMP, because that library reads OMP_NUM_THREADS and its other variables
// once, when it is loaded. A program may set them after importing stepkit and before importing PyTorch.
const std::optional<OpenMp>& openmp() {
  static const std::optional<OpenMp> found = [] {
    if (const std::optional<OpenMp> loaded = find_openmp(RTLD_DEFAULT)) return loaded;  // such as PyTorch's
    void* const library = dlopen("libgomp.so.1", RTLD_NOW);
    return library ? find_openmp(library) : std::nullopt;
  }();
  return found;
}

// Flush-to-zero is a per-thread setting, so results would otherwise depend on which thread took a tile.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

}  // namespace

int num_threads() {
  if (const int chosen = chosen_threads) return chosen;
  if (openmp()) return openmp()->max_threads();
  return static_cast<int>(std::max(1u, std::thread::hardware_concurrency()));
}

bool has_idle_core() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) != 0 || CPU_COUNT(&cores) > num_threads();
}

void set_num_threads(int count) { chosen_threads = count; }

void parallel_for(size_t count, int64_t bytes, const std::function<void(size_t)>& task,
                  const SideTask& meanwhile) {
  const int threads = bytes < kBytesForOpenMp ? 1 : num_threads();
  std::atomic<size_t> next = 0;
  auto work = [&, caller = std::this_thread::get_id()] {
    if (meanwhile && std::this_thread::get_id() == caller) meanwhile();
    const DefaultFloatEnvironment environment;
    // Runs of adjacent tasks prefetch better. Later runs are shorter, so that threads finish together.
    for (size_t seen; (seen = next.load(std::memory_order_relaxed)) < count;) {
      const size_t run =
          std::clamp<size_t>((count - seen) / (4 * static_cast<size_t>(threads)), 1, kLongestRun);
      const size_t first = next.fetch_add(run, std::memory_order_relaxed);
      for (size_t i = first; i < std::min(first + run, count); ++i) task(i);
    }
  };
  if (threads > 1 && !forked && openmp()) {
    // Always use every thread: libgomp ends those that a smaller team leaves out.
    const auto call = [](void* shared) { (*static_cast<decltype(work)*>(shared))(); };
    return openmp()->run_team(call, &work, static_cast<unsigned>(threads), 0);
  }
  std::vector<std::thread> workers;
  const auto wanted = static_cast<size_t>(std::clamp<int64_t>(bytes / kBytesPerNewThread, 1, threads) - 1);
  workers.reserve(wanted);
  try {
    while (workers.size() < wanted) workers.emplace_back(work);
  } catch (const std::system_error&) {
    // The threads that did start share the work.
  }
  work();
  for (std::thread& worker : workers) worker.join();
}

}  // namespace stepkit::cpu
