#include "memory/allocator.h"

#include <malloc.h>
#include <pthread.h>
#include <sys/sysinfo.h>

#include <cstring>

namespace stepkit::memory {
namespace {

constexpr int64_t kCacheLine = 64;
// Equal tensors would otherwise start in the same cache sets.
constexpr int64_t kPadding = 9 * kCacheLine;

size_t memory_and_swap() {
  struct sysinfo machine{};
  return sysinfo(&machine) == 0 ? (machine.totalram + machine.totalswap) * machine.mem_unit : SIZE_MAX / 4;
}

}  // namespace

Allocator::Allocator() : machine_bytes_(memory_and_swap()) {}

Allocator& Allocator::instance() {
  static Allocator& only = *[] {
    started_ = new Allocator;
    pthread_atfork([] { if_started()->mutex_.lock(); }, [] { if_started()->mutex_.unlock(); },
                   [] {
                     // If a child kept the spare pages, the parent would have to copy each to use it.
                     if_started()->arena_.release_spare(0);
                     if_started()->mutex_.unlock();
                   });
    return if_started();
  }();
  return only;
}

// Without the lock, so that NumPy's small arrays pay next to nothing.
bool Allocator::may_own(void* data) const {
  const auto address = reinterpret_cast<Address>(data);
  return address >= lowest_.load(std::memory_order_relaxed) &&
         address <= highest_.load(std::memory_order_relaxed);
}

void Allocator::count(int64_t change, Owner owner) {
  peak_ = std::max(peak_, allocated_ += change);
  most_since_emptied_ = std::max(most_since_emptied_, allocated_);
  owner == Owner::kTensor ? count_tensors(change) : void(array_bytes_ += change);
}

// The lock keeps other writers out, so plain stores will do, and those are much quicker than atomic sums.
void Allocator::count_tensors(int64_t change) {
  const int64_t now = tensor_bytes_ + change;
  tensor_bytes_.store(now, std::memory_order_relaxed);
  if (change <= 0) return;
  ever_tensor_bytes_.store(ever_tensor_bytes_ + change, std::memory_order_relaxed);
  const auto raise = [now](std::atomic<int64_t>& peak) {
    if (peak < now) peak.store(now, std::memory_order_relaxed);
  };
  raise(peak_tensor_bytes_);
  for (TensorCounter* counter : counters_) raise(counter->peak_);
}

std::optional<int64_t> Allocator::tightest_limit() const {
  std::optional<int64_t> least;
  for (const TensorCounter* counter : counters_) {
    if (counter->limit_) least = std::min(*counter->limit_, least.value_or(INT64_MAX));
  }
  return least;
}

// A little more than the peak or a budget, because blocks leave parts of their pages unused.
int64_t Allocator::wanted_in_arena(int64_t coming) const {
  const int64_t now = allocated_ + coming, peak = std::max(most_since_emptied_, now);
  int64_t wanted = peak + peak / 25 + 7 * kLargePage;
  if (const std::optional<int64_t> limit = tightest_limit()) {
    const int64_t most = std::max(now, *limit + array_bytes_ - foreign_bytes_);
    // Punching pages costs faults at every step. But the process is to grow by at most a tenth more than the
    // budget, and the libraries' own buffers take about 18 MiB of that.
    const int64_t slack = std::clamp(most / 10 - 9 * kLargePage, kLargePage, 16 * kLargePage + most / 64);
    wanted = std::min(wanted, most + slack);
  }
  return wanted - malloced_bytes_;
}

void* Allocator::allocate(size_t size, size_t alignment, Owner owner, bool zeroed) noexcept try {
  if (size < kSmallestBlock || size > machine_bytes_ || alignment > kSmallestBlock) return nullptr;
  const auto bytes = static_cast<int64_t>(size);
  const int64_t unit = std::max(static_cast<int64_t>(alignment), kCacheLine);
  const int64_t extent = round_up(bytes, kCacheLine) + std::max(unit, kPadding);
  std::vector<Range> dirty;
  std::unique_lock lock(mutex_);
  const int64_t begin = arena_.take(extent, wanted_in_arena(bytes), zeroed ? &dirty : nullptr);
  if (!begin) return nullptr;
  const int64_t data = round_up(begin, unit);
  const auto address = static_cast<Address>(data);
  blocks_[address] = {bytes, begin, extent, owner};
  lowest_ = std::min<Address>(lowest_, address);
  highest_ = std::max<Address>(highest_, address);
  count(bytes, owner);
  lock.unlock();
  for (const Range& range : dirty) {
    const int64_t from = std::max(range.begin, data), to = std::min(range.end, data + bytes);
    if (from < to) std::memset(reinterpret_cast<void*>(from), 0, static_cast<size_t>(to - from));
  }
  return reinterpret_cast<void*>(data);
} catch (const std::bad_alloc&) {
  return nullptr;
}

bool Allocator::count_malloced(void* data, size_t size) noexcept try {
  const std::lock_guard lock(mutex_);
  const auto bytes = static_cast<int64_t>(size);
  const int64_t change = bytes - malloced_.insert(reinterpret_cast<Address>(data), bytes);
  malloced_bytes_ += change;
  count(change, Owner::kTensor);
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

bool Allocator::release(void* data, Owner owner) noexcept {
  if (!data || (owner == Owner::kArray && !may_own(data))) return false;
  const auto address = reinterpret_cast<Address>(data);
  const std::lock_guard lock(mutex_);
  if (const int64_t bytes = malloced_.remove(address)) {
    malloced_bytes_ -= bytes;
    count(-bytes, Owner::kTensor);
    return false;
  }
  const auto found = blocks_.extract(address);
  if (!found) {
    const size_t size = owner == Owner::kTensor ? malloc_usable_size(data) : 0;
    if (size >= kSmallestBlock) freed_foreign_ += static_cast<int64_t>(size);
    return false;
  }
  const Block& block = found.mapped();
  count(-block.bytes, block.owner);
  try {
    arena_.give_back(block.begin, block.extent);
    if (tightest_limit()) arena_.release_spare(wanted_in_arena(0));
  } catch (const std::bad_alloc&) {
    // With no memory left for the bookkeeping, the block is lost.
  }
  return true;
}

size_t Allocator::size_of(void* data) noexcept {
  if (!may_own(data)) return 0;
  const std::lock_guard lock(mutex_);
  const auto found = blocks_.find(reinterpret_cast<Address>(data));
  return found == blocks_.end() ? 0 : static_cast<size_t>(found->second.bytes);
}

bool Allocator::counts_tensor(Address data) {
  const std::lock_guard lock(mutex_);
  const auto found = blocks_.find(data);
  return found == blocks_.end() ? malloced_.find(data) > 0 : found->second.owner == Owner::kTensor;
}

void Allocator::count_foreign(int64_t change) {
  const std::lock_guard lock(mutex_);
  foreign_bytes_ += change;
  count_tensors(change);
}

bool Allocator::take_freed_foreign(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  return freed_foreign_ >= bytes && (freed_foreign_ = 0, true);
}

Stats Allocator::stats() {
  const std::lock_guard lock(mutex_);
  return {allocated_, peak_, arena_.held_bytes() + malloced_bytes_};
}

void Allocator::reset_peak() {
  const std::lock_guard lock(mutex_);
  peak_ = allocated_;
}

void Allocator::empty_cache() {
  const std::lock_guard lock(mutex_);
  most_since_emptied_ = allocated_;
  arena_.release_spare(0);
  // Pages that are nearly full are worth more as huge pages than for what they would give.
  const int64_t in_arena = allocated_ - malloced_bytes_;
  arena_.release_unused(in_arena + in_arena / 50);
  arena_.unmap_unused();
}

int64_t Allocator::arena_bytes() {
  const std::lock_guard lock(mutex_);
  return arena_.held_bytes();
}

TensorCounter::TensorCounter() {
  const std::lock_guard lock(allocator_.mutex_);
  allocator_.counters_.push_back(this);
  peak_ = allocator_.tensor_bytes();
}

TensorCounter::~TensorCounter() {
  const std::lock_guard lock(allocator_.mutex_);
  std::vector<TensorCounter*>& all = allocator_.counters_;
  all.erase(std::find(all.begin(), all.end(), this));
}

TensorCounter::Count TensorCounter::count() const {
  return {allocator_.tensor_bytes_, allocator_.ever_tensor_bytes_, allocator_.peak_tensor_bytes_};
}

int64_t TensorCounter::take_peak() {
  const int64_t now = allocator_.tensor_bytes_;
  return peak_ == now ? now : std::max(peak_.exchange(now), now);
}

void TensorCounter::set_limit(std::optional<int64_t> bytes) {
  const std::lock_guard lock(allocator_.mutex_);
  if ((limit_ = bytes)) allocator_.arena_.release_unused(allocator_.wanted_in_arena(0));
}

}  // namespace stepkit::memory
