#pragma once

#include <sys/types.h>

#include <string>

#include "core/array.h"

namespace stepkit::memory {

// A private file with no name, which the system deletes however the process ends. Failures are FileErrors.
class SpillFile {
 public:
  explicit SpillFile(std::string directory);
  SpillFile(const SpillFile&) = delete;
  SpillFile& operator=(const SpillFile&) = delete;
  ~SpillFile();

  // Several threads may call these at once.
  void write(int64_t offset, Address source, int64_t bytes) const;
  void read(int64_t offset, Address target, int64_t bytes) const;
  // Returns false if the system says that it would have to wait for the disk.
  bool read_if_cached(int64_t offset, Address target, int64_t bytes) const;

  // Allocate and free the disk space of a part of the file.
  void reserve(int64_t offset, int64_t bytes) const;
  void discard(int64_t offset, int64_t bytes) const;
  // Not for a file that any process has mapped. In a forked child it does nothing.
  void truncate(int64_t bytes) const;
  int descriptor() const { return descriptor_; }

 private:
  template <class Call>
  void repeat(Call call, const char* verb, int64_t offset, Address memory, int64_t bytes) const;

  std::string directory_;
  int descriptor_;
  pid_t creator_;
};

// Whether files in a directory live in memory, so that spilling there frees nothing.
bool is_in_memory(const std::string& directory);

}  // namespace stepkit::memory
