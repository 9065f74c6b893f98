// How the process gets pages from the system, and gives them back.
#pragma once

#include "core/array.h"

namespace stepkit::memory {

// The unit in which stepkit holds, moves and gives back memory. On x86-64 it is one of the system's huge
// pages.
inline constexpr int64_t kLargePage = 2 << 20;
int64_t page_bytes();
// Whether the system's huge pages are no larger than `kLargePage`. On ARM with 64 KiB pages they are 512 MiB,
// so that touching one byte would take more memory than many budgets allow. Then stepkit does without them.
bool huge_pages_fit();

// The number in a file of /proc or /sys.
int64_t system_setting(const char* path, int64_t otherwise);

// The process's resident memory; 0 where there is no /proc.
struct Resident {
  int64_t anonymous, of_files;
};
Resident resident_memory();

// malloc keeps what is freed, and reuses the holes so badly that swapping alone would not shrink the process.
// Trimming costs page faults when the memory is reused, so it waits until the heap is about to grow. Under
// stepkit's allocator the heap does not grow, and is trimmed only as older tensors leave it.
class HeapTrimmer {
 public:
  // Trims, and returns true, if the heap is over `tolerance` bytes above its largest trimmed size.
  bool trim_if_grown(int64_t tolerance);

 private:
  int64_t most_needed_ = 0;
};

// For new memory that is about to be filled. With small pages, the faults cost more than the filling.
void prefer_huge_pages(Address data, int64_t bytes);
// For a part of a file's private mapping that nothing is writing to: takes its pages out of the resident
// memory, if they all still equal the file's.
void drop_unwritten_pages(Address data, int64_t bytes);

}  // namespace stepkit::memory
