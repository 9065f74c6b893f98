// Memory whose pages belong to a spill file, so that the system can drop them when it runs short.
//
// Across a fork it behaves as ordinary memory does: each process keeps what was there, and sees only its own
// writes. For that, a fork makes every mapping copy-on-write, and its part of the file stays as it is until
// the child has ended.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

namespace stepkit::memory {

// Thread-safe. Failures are FileErrors.
class MappedFile : public std::enable_shared_from_this<MappedFile> {
 public:
  // If it `avoids_pages`, `read` and `write` go to the file, and leave no page in the process.
  MappedFile(std::string directory, bool avoids_pages)
      : directory_(std::move(directory)), avoids_pages_(avoids_pages) {}

  // Maps whole pages. Disk space is reserved now, since a write to memory cannot report a full disk.
  std::shared_ptr<char> map(int64_t bytes);
  // Copies to and from a part of one mapping. They are safe while `move_after_fork` runs.
  void write(char* mapped, const char* source, int64_t bytes) const;
  void read(const char* mapped, char* target, int64_t bytes) const;
  // Takes the pages that have been touched out of the process's resident memory. Their contents stay.
  void drop_pages() const;
  // Exempts the mapping at this address from that.
  static void keep_pages(const char* mapped);

  static bool is_copy_on_write(const char* mapped);
  bool must_move() const { return must_move_; }
  // A write to a copy-on-write page takes memory that cannot be dropped, so this moves every mapping to a
  // new file, at the same address. Meanwhile only `write` may write to them.
  void move_after_fork();

 private:
  struct File;
  struct Mapping;
  struct Registry;
  static Registry& registry();
  static int64_t next_fork();
  static void before_fork();
  static void after_fork(bool is_child);
  static const Mapping& mapping_at(const char* mapped);
  void place(Mapping& mapping);

  std::string directory_;
  bool avoids_pages_;
  std::weak_ptr<File> file_;  // where new mappings go; they own it
  std::atomic<bool> must_move_ = false;
};

}  // namespace stepkit::memory
