#include "memory/heap.h"

#include <fcntl.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <fstream>
#include <vector>

#include "memory/allocator.h"

namespace stepkit::memory {

int64_t page_bytes() { return getpagesize(); }

bool huge_pages_fit() {
  // Where /sys is hidden: a huge page spans one page table, which is a page of 8-byte entries.
  static const int64_t bytes =
      system_setting("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size", page_bytes() / 8 * page_bytes());
  return bytes <= kLargePage;
}

int64_t system_setting(const char* path, int64_t otherwise) {
  int64_t value;
  return std::ifstream(path) >> value ? value : otherwise;
}

Resident resident_memory() {
  char text[128] = {};
  const int descriptor = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return {};
  const ssize_t count = read(descriptor, text, sizeof text - 1);
  close(descriptor);
  int64_t pages = 0, of_files = 0;
  if (count > 0) std::sscanf(text, "%*s %" SCNd64 " %" SCNd64, &pages, &of_files);
  return {(pages - of_files) * page_bytes(), of_files * page_bytes()};
}

bool HeapTrimmer::trim_if_grown(int64_t tolerance) {
  Allocator* const allocator = Allocator::if_started();
  const auto heap_bytes = [&] {
    return resident_memory().anonymous - (allocator ? allocator->arena_bytes() : 0);
  };
  const bool has_lost_tensors = allocator && allocator->take_freed_foreign(kLargePage);
  if (!has_lost_tensors && heap_bytes() <= most_needed_ + tolerance) return false;
#ifdef __GLIBC__
  malloc_trim(0);
#endif
  most_needed_ = std::max(most_needed_, heap_bytes());
  return true;
}

void prefer_huge_pages(Address data, int64_t bytes) {
  const Address begin = (data + kLargePage - 1) / kLargePage * kLargePage;
  const Address end = (data + static_cast<Address>(bytes)) / kLargePage * kLargePage;
  if (begin < end && huge_pages_fit()) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

// A page that has been written is anonymous, in memory or in swap. /proc/self/pagemap shows which are.
void drop_unwritten_pages(Address data, int64_t bytes) {
  constexpr uint64_t kPresent = uint64_t{1} << 63, kSwapped = kPresent >> 1, kOfFile = kPresent >> 2;
  const auto page = static_cast<Address>(page_bytes());
  const Address first = (data + page - 1) / page, end = (data + static_cast<Address>(bytes)) / page;
  std::vector<uint64_t> entries(std::max(first, end) - first);
  const auto size = static_cast<ssize_t>(entries.size() * sizeof(uint64_t));
  const int descriptor = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return;
  const bool is_read = pread(descriptor, entries.data(), static_cast<size_t>(size),
                             static_cast<off_t>(first * sizeof(uint64_t))) == size;
  close(descriptor);
  const auto is_written = [](uint64_t entry) {
    return (entry & (kPresent | kSwapped)) && !(entry & kOfFile);
  };
  if (is_read && std::none_of(entries.begin(), entries.end(), is_written))
    madvise(reinterpret_cast<void*>(first * page), entries.size() * page, MADV_DONTNEED);
}

}  // namespace stepkit::memory
