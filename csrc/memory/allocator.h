// The process's allocator for large tensors and arrays, and its count of them. Any thread may call it.
#pragma once

#include <atomic>
#include <mutex>

#include "memory/arena.h"
#include "memory/size_table.h"

namespace stepkit::memory {

// A budget covers PyTorch's tensors, and not NumPy's arrays.
enum class Owner { kTensor, kArray };

struct Stats {
  int64_t allocated, peak, reserved;
};

class TensorCounter;

class Allocator {
 public:
  // Smaller blocks stay with malloc, which is quick for them and reuses their holes well.
  static constexpr size_t kSmallestBlock = 64 << 10;

  // It is never destroyed, since tensors are freed until the process ends.
  static Allocator& instance();
  // Null until `instance` has been called.
  static Allocator* if_started() { return started_; }

  // Null if the block is small or cannot be had. The caller then asks malloc, which knows how to refuse.
  void* allocate(size_t bytes, size_t alignment, Owner owner, bool zeroed) noexcept;
  // Counts a tensor that malloc has served. Returns false if there is no memory to do so.
  bool count_malloced(void* data, size_t bytes) noexcept;
  // Takes any pointer. Returns false if the block is malloc's, and the caller has to free it.
  bool release(void* data, Owner owner) noexcept;
  // The size of a block from `allocate`; 0 for any other pointer.
  size_t size_of(void* data) noexcept;

  // Whether a tensor at this address is counted.
  bool counts_tensor(Address data);
  // Adds to the tensors' count, for memory that came from elsewhere. It is no part of `stats`.
  void count_foreign(int64_t change);
  // Whether this much of older, large tensors has been freed since the answer was last true.
  bool take_freed_foreign(int64_t bytes);

  int64_t tensor_bytes() const { return tensor_bytes_; }
  size_t largest_block() const { return machine_bytes_; }
  Stats stats();
  void reset_peak();
  void empty_cache();
  int64_t arena_bytes();

 private:
  friend class TensorCounter;
  struct Block {
    int64_t bytes, begin, extent;
    Owner owner;
  };

  Allocator();
  bool may_own(void* data) const;
  void count(int64_t change, Owner owner);
  void count_tensors(int64_t change);
  std::optional<int64_t> tightest_limit() const;
  int64_t wanted_in_arena(int64_t coming) const;

  static inline std::atomic<Allocator*> started_ = nullptr;
  const size_t machine_bytes_;
  std::atomic<Address> lowest_ = UINTPTR_MAX, highest_ = 0;  // of any block so far

  std::mutex mutex_;  // for all below
  Arena arena_;
  std::unordered_map<Address, Block> blocks_;
  SizeTable malloced_;
  std::vector<TensorCounter*> counters_;
  int64_t allocated_ = 0, peak_ = 0;
  int64_t most_since_emptied_ = 0;  // `peak_` without its resets, which must not make the arena shrink
  int64_t malloced_bytes_ = 0, array_bytes_ = 0, foreign_bytes_ = 0, freed_foreign_ = 0;
  // A budget reads these without the lock, since it does so for every saved tensor.
  std::atomic<int64_t> tensor_bytes_ = 0, ever_tensor_bytes_ = 0, peak_tensor_bytes_ = 0;
};

// One budget's view of the tensors' memory.
class TensorCounter {
 public:
  struct Count {
    int64_t current, ever, peak;
  };

  TensorCounter();
  TensorCounter(const TensorCounter&) = delete;
  ~TensorCounter();

  Count count() const;
  // The most that there was since the last call.
  int64_t take_peak();
  // While there is a limit, the allocator keeps no spare memory beyond it.
  void set_limit(std::optional<int64_t> bytes);

 private:
  friend class Allocator;
  Allocator& allocator_ = Allocator::instance();
  std::atomic<int64_t> peak_ = 0;
  std::optional<int64_t> limit_;
};

}  // namespace stepkit::memory
