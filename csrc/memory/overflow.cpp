#include "memory/overflow.h"

#include <pthread.h>
#include <sys/mman.h>

#include "memory/allocator.h"
#include "memory/free_list.h"

namespace stepkit::memory {

Overflow& Overflow::instance() {
  static Overflow& only = *[] {
    pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); },
                   [] {
                     // The child does not have the dropper's thread.
                     static_cast<void>(instance().dropper_.release());
                     instance().set_limit(std::nullopt);
                     instance().mutex_.unlock();
                   });
    return new Overflow;
  }();
  return only;
}

void Overflow::open(const std::string& directory, int64_t tolerance) {
  const std::lock_guard lock(mutex_);
  if (!file_) file_ = std::make_shared<MappedFile>(directory, true);
  tolerance_ = std::max(tolerance, kLargePage);
}

void Overflow::close() {
  set_limit(std::nullopt);
  std::unique_lock lock(mutex_);
  const std::unique_ptr<PageDropper> stopped = std::move(dropper_);
  file_ = nullptr;
  lock.unlock();
}

void Overflow::start_dropping() {
  if (!dropper_) dropper_ = std::make_unique<PageDropper>([this] { drop_pages(); }, tolerance_);
  dropper_->alert();
}

void Overflow::catch_up() {
  std::unique_lock lock(mutex_);
  PageDropper* const dropper = dropper_.get();
  lock.unlock();
  if (dropper) dropper->catch_up();
}

void* Overflow::allocate(size_t size, size_t alignment) noexcept try {
  const auto bytes = static_cast<int64_t>(size);
  int64_t limit = limit_;
  if (limit == INT64_MAX || size < Allocator::kSmallestBlock || bytes < 0) return nullptr;
  const int64_t level = Allocator::instance().tensor_bytes(), lower = level + growth_;
  if (lower < limit && limit_.compare_exchange_strong(limit, lower)) limit = lower;
  if (level <= limit - bytes) return nullptr;
  std::unique_lock lock(mutex_);
  const std::shared_ptr<MappedFile> file = file_;
  lock.unlock();
  if (!file || alignment > static_cast<size_t>(page_bytes()) || size > Allocator::instance().largest_block())
    return nullptr;
  const std::shared_ptr<char> block = file->map(round_up(bytes, page_bytes()));
  const std::lock_guard guard(mutex_);
  if (file_) start_dropping();
  blocks_[reinterpret_cast<Address>(block.get())] = {block, bytes};
  bytes_ += bytes;
  return block.get();
} catch (const std::exception&) {
  return nullptr;
}

bool Overflow::release(void* data) noexcept {
  if (!may_own(reinterpret_cast<Address>(data))) return false;
  std::unique_lock lock(mutex_);
  const auto block = blocks_.extract(reinterpret_cast<Address>(data));
  if (block) bytes_ -= block.mapped().second;
  lock.unlock();
  return !block.empty();
}

bool Overflow::owns(Address data) {
  if (!may_own(data)) return false;
  const std::lock_guard lock(mutex_);
  return blocks_.count(data);
}

bool Overflow::is_copy_on_write(Address data) {
  return owns(data) && MappedFile::is_copy_on_write(reinterpret_cast<const char*>(data));
}

bool Overflow::must_move() {
  const std::lock_guard lock(mutex_);
  return file_ && file_->must_move();
}

void Overflow::move_after_fork() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<MappedFile> file = file_;
  lock.unlock();
  if (file) file->move_after_fork();
}

void Overflow::keep_pages(Address data) {
  if (owns(data)) MappedFile::keep_pages(reinterpret_cast<const char*>(data));
}

void Overflow::set_mapping(Address data, int64_t bytes) {
  const std::lock_guard lock(mutex_);
  if (bytes == 0 || !file_) return void(mappings_.erase(data));
  if (mappings_.empty()) most_mapped_ = resident_memory().of_files + 8 * tolerance_;
  mappings_[data] = bytes;
  start_dropping();
}

// The program may be writing to a private mapping, so the system is asked to reclaim its pages. Unlike
// MADV_DONTNEED, that never loses a write. But the pages then have to come from the disk again, and those
// that another process has mapped stay.
void Overflow::drop_pages() {
  constexpr int kPageOut = 21;  // MADV_PAGEOUT, from Linux 5.4
  std::unique_lock lock(mutex_);
  const auto [file, mappings, most_mapped] = std::tuple(file_, mappings_, most_mapped_);
  lock.unlock();
  if (file) file->drop_pages();
  if (mappings.empty() || resident_memory().of_files <= most_mapped) return;
  for (const auto& [data, bytes] : mappings)
    madvise(reinterpret_cast<void*>(data), static_cast<size_t>(bytes), kPageOut);
}

}  // namespace stepkit::memory
