#pragma once

#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <string>

#include "core/array.h"

namespace stepkit::cpu {

// A private file with no name, which the system takes back however the process ends. Failures are FileErrors.
class SpillFile : public std::enable_shared_from_this<SpillFile> {
 public:
  explicit SpillFile(std::string directory);
  SpillFile(const SpillFile&) = delete;
  SpillFile& operator=(const SpillFile&) = delete;
  ~SpillFile();

  // Several threads may call these at once.
  void write(int64_t offset, Address source, int64_t bytes) const;
  void read(int64_t offset, Address target, int64_t bytes) const;

  // Whole pages, for a file that is used in no other way. Their room on the disk is taken now, since a write
  // to memory has no way to fail. The mapping keeps the file open.
  std::shared_ptr<char> append_and_map(int64_t bytes);

 private:
  template <class Call>
  void repeat(Call call, const char* verb, int64_t offset, Address memory, int64_t bytes) const;

  std::string directory_;
  int descriptor_;
  pid_t creator_;
  int64_t mapped_bytes_ = 0;
};

// Whether files in a directory live in memory, so that spilling there frees nothing.
bool is_in_memory(const std::string& directory);

}  // namespace stepkit::cpu
