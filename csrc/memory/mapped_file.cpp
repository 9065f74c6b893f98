#include "memory/mapped_file.h"

#include <pthread.h>
#include <sys/mman.h>

#include <cerrno>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "core/errors.h"
#include "memory/forked_children.h"
#include "memory/free_list.h"
#include "memory/heap.h"
#include "memory/spill_file.h"

namespace stepkit::memory {

struct MappedFile::File {
  explicit File(const std::string& directory) : spill(directory) { unused.add(0, int64_t{1} << 60); }

  // A process may have only about 65,000 mappings, and the system merges neighbours whose parts of the file
  // are neighbours too. So each part asks for its own offset in a range of addresses that was once free.
  void* preferred_address(int64_t offset) {
    constexpr size_t kRange = size_t{1} << 40;
    if (!range) {
      void* const found =
          mmap(nullptr, kRange, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      if (found == MAP_FAILED) return nullptr;
      munmap(found, kRange);
      range = round_up(reinterpret_cast<int64_t>(found), kLargePage);
    }
    return reinterpret_cast<void*>(range + offset);
  }

  // Takes a part of the file, and returns its offset. The part is left blank if `source` is null. With
  // `drops_pages`, `source` is a mapping to which nothing writes meanwhile.
  int64_t copy(const char* source, int64_t bytes, bool drops_pages) {
    const int64_t offset = *unused.take(bytes);
    try {
      spill.reserve(offset, bytes);
      // In pieces, since reading a mapping makes its pages resident.
      for (int64_t done = 0, piece; source && done < bytes; done += piece) {
        const auto from = reinterpret_cast<Address>(source + done);
        spill.write(offset + done, from, piece = std::min(bytes - done, 2 * kLargePage));
        if (drops_pages) drop_unwritten_pages(from, piece);
      }
    } catch (...) {
      release(offset, bytes);
      throw;
    }
    return offset;
  }

  void release(int64_t offset, int64_t bytes) {
    spill.discard(offset, bytes);
    unused.add(offset, bytes);
  }

  SpillFile spill;
  FreeList unused;
  int64_t range = 0;
  int64_t first_fork = next_fork();  // after the file was made
  pid_t writer = getpid();           // the one process that takes and releases parts
};

struct MappedFile::Mapping {
  std::shared_ptr<MappedFile> owner;
  int64_t bytes;
  char* memory = nullptr;
  std::shared_ptr<File> file{};
  int64_t offset = 0;
  int64_t first_fork = 0;  // the children of this fork and of later ones inherit that part of the file
  bool is_private = false, keeps_pages = false;
  bool is_freed = false;  // see Registry::free
  // During a fork, if it could not be made private: the child's copy, unless that failed too.
  std::shared_ptr<File> childs_file{};
  int64_t childs_offset = 0;

  // Maps a part of a file, replacing any current mapping. MAP_FIXED would do that in one call, but
  // leaves a hole when it fails.
  bool map(File& source, int64_t at, int sharing) {
    const auto size = static_cast<size_t>(bytes);
    void* const preferred = memory ? nullptr : source.preferred_address(at);
    void* made = mmap(preferred, size, PROT_READ | PROT_WRITE, sharing, source.spill.descriptor(), at);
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

  // A forked child may still read the part of the file behind a private mapping.
  void drop_contents() const {
    is_private ? void(madvise(memory, static_cast<size_t>(bytes), MADV_DONTNEED))
               : file->spill.discard(offset, bytes);
  }
};

struct MappedFile::Registry {
  using Mappings = std::map<const char*, Mapping>;  // by address

  // A part of a file that only the children of some forks still use. They would crash or read zeros if it
  // were released.
  struct Inherited {
    std::weak_ptr<File> file;
    int64_t offset, bytes, first_fork, end_fork;
  };

  void release(const Mapping& mapping) {
    if (mapping.file->writer != getpid()) return;
    if (mapping.first_fork < children.next()) release_inherited();
    if (children.any_between(mapping.first_fork, children.next()))
      inherited.push_back({mapping.file, mapping.offset, mapping.bytes, mapping.first_fork, children.next()});
    else
      mapping.file->release(mapping.offset, mapping.bytes);
  }

  // Releases the parts whose children have ended.
  void release_inherited() {
    if (!children.forget_ended()) return;
    for (Inherited& part : std::exchange(inherited, {})) {
      const std::shared_ptr<File> file = part.file.lock();
      if (file && children.any_between(part.first_fork, part.end_fork))
        inherited.push_back(std::move(part));
      else if (file)
        file->release(part.offset, part.bytes);
    }
  }

  void add(Mapping made) {
    const char* const address = made.memory;
    const auto at = mappings.emplace(address, std::move(made)).first;
    runs += 1 - joins_previous(at) - joins_previous(std::next(at));
  }

  // A hole splits a run of neighbours into two of the system's mappings. So once there are many runs, a small
  // hole stays mapped until a neighbour is freed too.
  void free(const char* memory) {
    constexpr int64_t kMostRuns = 2000, kLargeHole = 16 << 20;
    auto first = mappings.find(memory), end = std::next(first);
    Mapping& freed = first->second;
    freed.is_freed = true;
    while (joins_previous(first) && std::prev(first)->second.is_freed) --first;
    while (joins_previous(end) && end->second.is_freed) ++end;
    const int64_t bytes = std::prev(end)->first + std::prev(end)->second.bytes - first->first;
    const int neighbours = joins_previous(first) + joins_previous(end);
    if (neighbours == 2 && runs >= kMostRuns && bytes < kLargeHole) return freed.drop_contents();
    runs += neighbours - 1;
    munmap(first->second.memory, static_cast<size_t>(bytes));
    for (; first != end; first = mappings.erase(first)) release(first->second);
  }

  bool joins_previous(Mappings::iterator at) const {
    if (at == mappings.begin() || at == mappings.end()) return false;
    const Mapping& previous = std::prev(at)->second;
    return previous.memory + previous.bytes == at->first;
  }

  std::mutex mutex;
  Mappings mappings;
  int64_t runs = 0;  // of mappings that are neighbours
  ForkedChildren children;
  std::vector<Inherited> inherited;
};

// Leaked, because a mapping may outlive static objects.
MappedFile::Registry& MappedFile::registry() {
  static Registry& all = []() -> Registry& {
    pthread_atfork(before_fork, [] { after_fork(false); }, [] { after_fork(true); });
    return *new Registry;
  }();
  return all;
}

int64_t MappedFile::next_fork() { return registry().children.next(); }

// A private mapping counts as memory under `ulimit -d` or strict overcommit, and may be refused. The child
// then gets a copy in a file of its own.
void MappedFile::before_fork() {
  registry().mutex.lock();
  registry().release_inherited();
  if (!registry().mappings.empty()) registry().children.before_fork();
  std::map<MappedFile*, std::shared_ptr<File>> childs_files;
  for (auto& [address, mapping] : registry().mappings) {
    mapping.owner->must_move_ = true;
    if (!mapping.is_private)
      mapping.is_private = mapping.map(*mapping.file, mapping.offset, MAP_PRIVATE | MAP_NORESERVE);
    if (mapping.is_private) continue;
    try {
      std::shared_ptr<File>& file = childs_files[mapping.owner.get()];
      if (!file) file = std::make_shared<File>(mapping.owner->directory_);
      mapping.childs_offset = file->copy(mapping.memory, mapping.bytes, false);
      mapping.childs_file = file;
    } catch (const std::exception&) {
      // Most children never touch the mapping, so the fork goes ahead.
    }
  }
}

// A child that has no copy must not read what the parent writes later, so touching the mapping kills it.
void MappedFile::after_fork(bool is_child) {
  registry().children.after_fork(is_child);
  if (is_child) registry().inherited.clear();
  for (auto& [address, mapping] : registry().mappings) {
    const std::shared_ptr<File> copy = std::move(mapping.childs_file);
    if (!is_child || mapping.is_private) continue;
    if (copy && mapping.map(*copy, mapping.childs_offset, MAP_SHARED)) {
      mapping.file = copy, mapping.offset = mapping.childs_offset;
      copy->writer = getpid();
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
  if (!file || file->writer != getpid()) file_ = file = std::make_shared<File>(directory_);
  const int64_t offset = file->copy(mapping.is_freed ? nullptr : mapping.memory, mapping.bytes, true);
  if (!mapping.map(*file, offset, MAP_SHARED)) {
    const int error = errno;
    file->release(offset, mapping.bytes);
    throw FileError(error, "cannot map the spill file in spill_dir", directory_);
  }
  mapping.file = std::move(file);
  mapping.offset = offset;
  mapping.first_fork = next_fork();
  mapping.is_private = false;
  if (mapping.is_freed) mapping.drop_contents();
}

std::shared_ptr<char> MappedFile::map(int64_t bytes) {
  std::unique_lock lock(registry().mutex);
  if (!registry().inherited.empty()) registry().release_inherited();
  Mapping made{shared_from_this(), bytes};
  place(made);
  char* const address = made.memory;
  registry().add(std::move(made));
  lock.unlock();
  return {address, [](char* memory) {
            const std::lock_guard guard(registry().mutex);
            registry().free(memory);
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

// A part of a file stays as it is when `move_after_fork` leaves it, so the lock is not needed for the copy.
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
  char *begin = nullptr, *end = nullptr;  // of a run of neighbours, which takes one system call
  const auto drop_run = [&] { madvise(begin, static_cast<size_t>(end - begin), MADV_DONTNEED); };
  for (const auto& [address, mapping] : registry().mappings) {
    if (mapping.owner.get() != this || mapping.is_private || mapping.keeps_pages) continue;
    if (mapping.memory != end) drop_run(), begin = mapping.memory;
    end = mapping.memory + mapping.bytes;
  }
  drop_run();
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
  const auto is_older = [](const File& file) { return file.first_fork < next_fork(); };
  if (const std::shared_ptr<File> current = file_.lock(); current && is_older(*current)) file_.reset();
  for (auto& [address, mapping] : registry().mappings) {
    if (mapping.owner.get() == this && is_older(*mapping.file)) place(mapping);
  }
  must_move_ = false;
}

}  // namespace stepkit::memory
