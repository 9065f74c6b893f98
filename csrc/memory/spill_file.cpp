#include "memory/spill_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

#include "core/errors.h"

namespace stepkit::memory {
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

SpillFile::~SpillFile() { close(descriptor_); }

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

bool SpillFile::read_if_cached(int64_t offset, Address target, int64_t bytes) const {
  const iovec memory{reinterpret_cast<void*>(target), static_cast<size_t>(bytes)};
  const ssize_t count = preadv2(descriptor_, &memory, 1, offset, RWF_NOWAIT);
  if (count >= 0 || errno == EAGAIN) return count == bytes;
  return read(offset, target, bytes), true;  // some file systems cannot tell
}

void SpillFile::reserve(int64_t offset, int64_t bytes) const {
  int code = EINTR;
  while (code == EINTR) code = posix_fallocate(descriptor_, offset, bytes);
  if (code != 0) throw FileError(code, "cannot extend the spill file in spill_dir", directory_);
}

void SpillFile::discard(int64_t offset, int64_t bytes) const {
  fallocate(descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes);
}

void SpillFile::truncate(int64_t bytes) const {
  if (getpid() != creator_) return;
  [[maybe_unused]] const int ignored = ftruncate(descriptor_, bytes);
}

bool is_in_memory(const std::string& directory) {
  struct statfs system;
  return statfs(directory.c_str(), &system) == 0 &&
         (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC);
}

}  // namespace stepkit::memory
