// Keeps what a script allocates outside its steps, as it builds or loads a model, within the budget.
//
// Past a limit, each large tensor gets its memory from a spill file, whose pages are dropped from the process
// as they pile up. So it does not matter which library or thread makes the tensor.
#pragma once

#include <map>
#include <optional>
#include <unordered_map>

#include "memory/mapped_file.h"
#include "memory/page_dropper.h"

namespace stepkit::memory {

// Any thread may call it.
class Overflow {
 public:
  // It is never destroyed, since tensors are freed until the process ends.
  static Overflow& instance();

  // About `tolerance` bytes of the file's pages may be resident. A forked child has to call this again.
  void open(const std::string& directory, int64_t tolerance);
  // A tensor overflows if it would take the counted tensors past `bytes`, or more than `growth` above their
  // lowest level from now on. With no `bytes`, none does.
  void set_limit(std::optional<int64_t> bytes, int64_t growth = 0) {
    growth_ = growth, limit_ = bytes.value_or(INT64_MAX);
  }
  // Stops dropping pages, and nothing overflows from then on.
  void close();

  // Null if the tensor is to have ordinary memory. That includes a full disk.
  void* allocate(size_t bytes, size_t alignment) noexcept;
  // Takes any pointer. Returns false unless `allocate` gave it.
  bool release(void* data) noexcept;
  bool owns(Address data);

  int64_t live_bytes() const { return bytes_; }
  // True for a block that is older than a fork. Takes any address.
  bool is_copy_on_write(Address data);
  // See MappedFile. While the blocks move, no other thread may write to one.
  bool must_move();
  void move_after_fork();
  // The pages of a block stay from now on, since its tensor counts towards the budget. Takes any address.
  void keep_pages(Address data);

  // Also drops the pages of another file's mapping, such as a checkpoint's, if far more than the tolerance
  // pile up. With 0 bytes, stops doing so.
  void set_mapping(Address data, int64_t bytes);
  // See PageDropper::catch_up. It must not run during `close`.
  void catch_up();

 private:
  Overflow() = default;
  bool may_own(Address data) const { return bytes_ > 0 && data % static_cast<Address>(page_bytes()) == 0; }
  void start_dropping();
  void drop_pages();

  std::atomic<int64_t> limit_ = INT64_MAX, growth_ = 0;
  std::atomic<int64_t> bytes_ = 0;
  std::mutex mutex_;  // for all below; it is never held during a call of `file_`
  std::shared_ptr<MappedFile> file_;
  int64_t tolerance_ = 0;
  int64_t most_mapped_ = 0;  // bytes of any files, before those of `mappings_` are dropped
  std::unordered_map<Address, std::pair<std::shared_ptr<char>, int64_t>> blocks_;  // with their bytes
  std::map<Address, int64_t> mappings_;
  std::unique_ptr<PageDropper> dropper_;
};

}  // namespace stepkit::memory
