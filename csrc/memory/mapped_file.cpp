#include "memory/mapped_file.h"

#include <pthread.h>
#include <sys/mman.h>

#include <cerrno>
#include <cstring>
#include <map>
#include <mutex>

#include "core/errors.h"
#include "memory/free_list.h"
#include "memory/heap.h"
#include "memory/spill_file.h"

namespace stepkit::memory {

struct MappedFile::File {
  explicit File(const std::string& directory) : spill(directory) { unused.add(0, int64_t{1} << 60); }

  // Takes a part of the file, and returns its offset. The part is left blank if `source` is null.
  int64_t copy(const char* source, int64_t bytes) {
    const int64_t offset = *unused.take(bytes);
    try {
      spill.reserve(offset, bytes);
      if (source) spill.write(offset, reinterpret_cast<Address>(source), bytes);
    } catch (...) {
      release(offset, bytes);
      throw;
    }
    return offset;
  }

  // After a fork nothing is discarded: the other process would crash or read zeros.
  void release(int64_t offset, int64_t bytes) {
    if (is_forked) return;
    spill.discard(offset, bytes);
    unused.add(offset, bytes);
  }

  SpillFile spill;
  FreeList unused;
  bool is_forked = false;
};

struct MappedFile::Mapping {
  std::shared_ptr<MappedFile> owner;
  int64_t bytes;
  char* memory = nullptr;
  std::shared_ptr<File> file{};
  int64_t offset = 0;
  bool is_private = false, keeps_pages = false;
  // During a fork, if it could not be made private: the child's copy, unless that failed too.
  std::shared_ptr<File> childs_file{};
  int64_t childs_offset = 0;

  // Maps a part of a file, replacing any current mapping. MAP_FIXED would do that in one call, but
  // leaves a hole when it fails.
  bool map(const File& source, int64_t at, int sharing) {
    const auto size = static_cast<size_t>(bytes);
    void* made = mmap(nullptr, size, PROT_READ | PROT_WRITE, sharing, source.spill.descriptor(), at);
    if (made == MAP_FAILED) return false;
    if (memory && mremap(made, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, memory) == MAP_FAILED) {
      munmap(made, size);
      return false;
    }
    if (!memory) memory = static_cast<char*>(made);
    // Each time the system writes a page back, the next write to it faults.
    prefer_huge_pages(reinterpret_cast<Address>(memory), bytes);
    return true;
  }
};

struct MappedFile::Registry {
  std::mutex mutex;
  std::map<const char*, Mapping> mappings;  // by address
};

// Leaked, because a mapping may outlive static objects.
MappedFile::Registry& MappedFile::registry() {
  static Registry& all = []() -> Registry& {
    pthread_atfork(before_fork, [] { after_fork(false); }, [] { after_fork(true); });
    return *new Registry;
  }();
  return all;
}

// A private mapping counts as memory under `ulimit -d` or strict overcommit, and may be refused. The child
// then gets a copy in a file of its own.
void MappedFile::before_fork() {
  registry().mutex.lock();
  std::map<MappedFile*, std::shared_ptr<File>> childs_files;
  for (auto& [address, mapping] : registry().mappings) {
    mapping.file->is_forked = true;
    mapping.owner->must_move_ = true;
    if (!mapping.is_private)
      mapping.is_private = mapping.map(*mapping.file, mapping.offset, MAP_PRIVATE | MAP_NORESERVE);
    if (mapping.is_private) continue;
    try {
      std::shared_ptr<File>& file = childs_files[mapping.owner.get()];
      if (!file) file = std::make_shared<File>(mapping.owner->directory_);
      mapping.childs_offset = file->copy(mapping.memory, mapping.bytes);
      mapping.childs_file = file;
    } catch (const std::exception&) {
      // Most children never touch the mapping, so the fork goes ahead.
    }
  }
}

// A child that has no copy must not read what the parent writes later, so touching the mapping kills it.
void MappedFile::after_fork(bool is_child) {
  for (auto& [address, mapping] : registry().mappings) {
    const std::shared_ptr<File> copy = std::move(mapping.childs_file);
    if (!is_child || mapping.is_private) continue;
    if (copy && mapping.map(*copy, mapping.childs_offset, MAP_SHARED)) {
      mapping.file = copy, mapping.offset = mapping.childs_offset;
    } else {
      mprotect(mapping.memory, static_cast<size_t>(mapping.bytes), PROT_NONE);
      mapping.is_private = true;  // so that `read` and `write` do not go to the parent's file either
    }
  }
  registry().mutex.unlock();
}

// Backs a mapping with a part of the current file, keeping its contents.
void MappedFile::place(Mapping& mapping) {
  std::shared_ptr<File> file = file_.lock();
  if (!file || file->is_forked) file_ = file = std::make_shared<File>(directory_);
  const int64_t offset = file->copy(mapping.memory, mapping.bytes);
  if (!mapping.map(*file, offset, MAP_SHARED)) {
    const int error = errno;
    file->release(offset, mapping.bytes);
    throw FileError(error, "cannot map the spill file in spill_dir", directory_);
  }
  mapping.file = std::move(file);
  mapping.offset = offset;
  mapping.is_private = false;
}

std::shared_ptr<char> MappedFile::map(int64_t bytes) {
  std::unique_lock lock(registry().mutex);
  Mapping made{shared_from_this(), bytes};
  place(made);
  char* const address = made.memory;
  registry().mappings.emplace(address, std::move(made));
  lock.unlock();
  return {address, [](char* memory) {
            const std::lock_guard guard(registry().mutex);
            const auto gone = registry().mappings.extract(memory);
            const Mapping& mapping = gone.mapped();
            munmap(memory, static_cast<size_t>(mapping.bytes));
            mapping.file->release(mapping.offset, mapping.bytes);
          }};
}

const MappedFile::Mapping& MappedFile::mapping_at(const char* mapped) {
  return (--registry().mappings.upper_bound(mapped))->second;
}

// In pieces, so that a fork or `drop_pages` does not have to wait long.
void MappedFile::write(char* mapped, const char* source, int64_t bytes) const {
  for (int64_t done = 0, piece; done < bytes; done += piece) {
    piece = avoids_pages_ ? std::min(bytes - done, 2 * kLargePage) : bytes;
    const std::lock_guard lock(registry().mutex);
    const Mapping& mapping = mapping_at(mapped);
    if (avoids_pages_ && !mapping.is_private) {
      const int64_t offset = mapping.offset + (mapped - mapping.memory) + done;
      mapping.file->spill.write(offset, reinterpret_cast<Address>(source + done), piece);
    } else {
      std::memcpy(mapped + done, source + done, static_cast<size_t>(piece));
    }
  }
}

// A file stays as it is after a fork, so the lock is not needed for the copy.
void MappedFile::read(const char* mapped, char* target, int64_t bytes) const {
  std::shared_ptr<File> file;
  int64_t offset = 0;
  if (avoids_pages_) {
    const std::lock_guard lock(registry().mutex);
    const Mapping& mapping = mapping_at(mapped);
    if (!mapping.is_private) file = mapping.file, offset = mapping.offset + (mapped - mapping.memory);
  }
  file ? file->spill.read(offset, reinterpret_cast<Address>(target), bytes)
       : void(std::memcpy(target, mapped, static_cast<size_t>(bytes)));
}

// A private mapping's changes are in its pages alone.
void MappedFile::drop_pages() const {
  const std::lock_guard lock(registry().mutex);
  for (const auto& [address, mapping] : registry().mappings) {
    if (mapping.owner.get() == this && !mapping.is_private && !mapping.keeps_pages)
      madvise(mapping.memory, static_cast<size_t>(mapping.bytes), MADV_DONTNEED);
  }
}

void MappedFile::keep_pages(const char* mapped) {
  const std::lock_guard lock(registry().mutex);
  registry().mappings.at(mapped).keeps_pages = true;
}

bool MappedFile::is_copy_on_write(const char* mapped) {
  const std::lock_guard lock(registry().mutex);
  return registry().mappings.at(mapped).is_private;
}

void MappedFile::move_after_fork() {
  const std::lock_guard lock(registry().mutex);
  for (auto& [address, mapping] : registry().mappings) {
    if (mapping.owner.get() == this && mapping.file->is_forked) place(mapping);
  }
  must_move_ = false;
}

}  // namespace stepkit::memory
