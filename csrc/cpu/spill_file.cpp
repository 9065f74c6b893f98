#include "cpu/spill_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

#include "core/errors.h"
#include "cpu/heap.h"

namespace stepkit::cpu {
namespace {

int open_nameless(const std::string& directory) {
  const int descriptor = open(directory.c_str(), O_TMPFILE | O_RDWR | O_EXCL | O_CLOEXEC, 0600);
  if (descriptor >= 0 || (errno != EOPNOTSUPP && errno != EISDIR)) return descriptor;
  // Some file systems, such as NFS, need a name for a moment.
  std::string path = directory + "/stepkit-XXXXXX";
  const int named = mkostemp(path.data(), O_CLOEXEC);
  if (named >= 0) unlink(path.c_str());
  return named;
}

}  // namespace

SpillFile::SpillFile(std::string directory)
    : directory_(std::move(directory)), descriptor_(open_nameless(directory_)), creator_(getpid()) {
  if (descriptor_ < 0) throw FileError(errno, "cannot create a spill file in spill_dir", directory_);
}

SpillFile::~SpillFile() {
  // Forked children, such as data loaders, hold the descriptor too, and would keep the space in use.
  if (getpid() == creator_) [[maybe_unused]]
    const int ignored = ftruncate(descriptor_, 0);
  close(descriptor_);
}

template <class Call>
void SpillFile::repeat(Call call, const char* verb, int64_t offset, Address memory, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count = call(descriptor_, reinterpret_cast<char*>(memory) + done,
                               static_cast<size_t>(bytes - done), offset + done);
    if (count > 0) {
      done += count;
    } else if (const int code = count == 0 ? EIO : errno; code != EINTR) {
      throw FileError(code, concat("cannot ", verb, " the spill file in spill_dir"), directory_);
    }
  }
}

void SpillFile::write(int64_t offset, Address source, int64_t bytes) const {
  repeat(pwrite, "write", offset, source, bytes);
}

void SpillFile::read(int64_t offset, Address target, int64_t bytes) const {
  repeat(pread, "read", offset, target, bytes);
}

std::shared_ptr<char> SpillFile::append_and_map(int64_t bytes) {
  const int64_t offset = mapped_bytes_;
  int code = EINTR;
  while (code == EINTR) code = posix_fallocate(descriptor_, offset, bytes);
  if (code != 0) {
    [[maybe_unused]] const int ignored = ftruncate(descriptor_, offset);
    throw FileError(code, "cannot extend the spill file in spill_dir", directory_);
  }
  const auto size = static_cast<size_t>(bytes);
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, offset);
  if (memory == MAP_FAILED) throw FileError(errno, "cannot map the spill file in spill_dir", directory_);
  // Each time the system writes a page back, the next write to it faults.
  prefer_huge_pages(reinterpret_cast<Address>(memory), bytes);
  mapped_bytes_ += bytes;
  return {static_cast<char*>(memory), [file = shared_from_this(), offset, bytes, size](char* mapping) {
            munmap(mapping, size);
            if (getpid() == file->creator_)
              fallocate(file->descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes);
          }};
}

bool is_in_memory(const std::string& directory) {
  struct statfs system;
  return statfs(directory.c_str(), &system) == 0 &&
         (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC);
}

}  // namespace stepkit::cpu
