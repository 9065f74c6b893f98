#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace stepkit::cpu {

// Something for the calling thread to do while other threads or a GPU work. May be empty.
using SideTask = std::function<void()>;

// Defaults to OpenMP's count, which follows OMP_NUM_THREADS and torch.set_num_threads.
int num_threads();
void set_num_threads(int count);
// Whether this process may run on more cores than it has threads to compute with.
bool has_idle_core();

// Runs task(0) to task(count - 1), on several threads if `bytes` of memory traffic repay that. Tasks run in
// the default floating-point environment. The calling thread runs `meanwhile` first. Neither may throw.
void parallel_for(size_t count, int64_t bytes, const std::function<void(size_t)>& task,
                  const SideTask& meanwhile);

}  // namespace stepkit::cpu
