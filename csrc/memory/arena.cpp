#include "memory/arena.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include <cerrno>

namespace stepkit::memory {
namespace {

// Linux 5.7 has these; the C library's headers may be older.
constexpr int kDontUnmap = 4, kFixedNoReplace = 0x100000;
constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
constexpr int64_t kExtension = int64_t{1} << 30, kSparingExtension = 16 << 20;

void* pointer(int64_t address) { return reinterpret_cast<void*>(address); }

int advise(int64_t begin, int64_t end, int advice) {
  return begin < end ? madvise(pointer(begin), static_cast<size_t>(end - begin), advice) : 0;
}

bool unmap(int64_t begin, int64_t end) {
  return begin < end && munmap(pointer(begin), static_cast<size_t>(end - begin)) == 0;
}

// Under `ulimit -v`, `ulimit -d` or strict overcommit, addresses count as if they were memory.
bool addresses_are_scarce() {
  for (const auto resource : {RLIMIT_AS, RLIMIT_DATA}) {
    if (rlimit limit; getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) return true;
  }
  return system_setting("/proc/sys/vm/overcommit_memory", 0) == 2;
}

}  // namespace

// A split page adds at most two mappings, so half of the limit is left to the rest of the process.
Arena::Arena()
    : usual_advice_(huge_pages_fit() ? MADV_HUGEPAGE : MADV_NOHUGEPAGE),
      most_split_(static_cast<size_t>(system_setting("/proc/sys/vm/max_map_count", 65530) / 4)) {}

// A block's two ends lie in small pages that are partly unused.
int64_t Arena::Page::held() const {
  return is_punched ? std::min(kLargePage, used + blocks * page_bytes()) : kLargePage;
}

// The only writer of `pages_`, `unfull_` and `held_`.
void Arena::set(int64_t address, std::optional<Page> page) {
  if (const auto old = pages_.find(address); old != pages_.end()) {
    held_ -= old->second.held();
    unfull_.erase({old->second.used, address});
    if (!page) pages_.erase(old);
  }
  if (!page) return;
  held_ += (pages_[address] = *page).held();
  if (!page->is_punched && page->used < kLargePage) unfull_.emplace(page->used, address);
}

std::optional<int64_t> Arena::spare() const {
  const auto after = unfull_.lower_bound({1, 0});
  return after == unfull_.begin() ? std::nullopt : std::optional(std::prev(after)->second);
}

// Maps more addresses, and takes a block from them.
int64_t Arena::extend(int64_t bytes, bool sparingly) {
  const int64_t size = std::max(round_up(bytes, kLargePage), sparingly ? kSparingExtension : kExtension);
  const int64_t unaligned = size + kLargePage;
  void* const made = mmap(nullptr, static_cast<size_t>(unaligned), PROT_READ | PROT_WRITE, kAnonymous, -1, 0);
  if (made == MAP_FAILED) return 0;
  const auto first = reinterpret_cast<int64_t>(made);
  const int64_t begin = round_up(first, kLargePage);
  unmap(first, begin);
  unmap(begin + size, first + unaligned);
  advise(begin, begin + size, usual_advice_);
  mapped_ += size;
  free_.add(begin, size);
  return *free_.take(bytes);
}

// One page a call, because before Linux 6.17 a move cannot span mappings.
Arena::Move Arena::move_spare_to(int64_t target) {
  const std::optional<int64_t> source = spare();
  if (!source || !can_move_ || (split_.size() >= most_split_ && !split_.count(target)))
    return Move::kNotMoved;
  split_.insert(target);
  constexpr int kFlags = MREMAP_MAYMOVE | MREMAP_FIXED | kDontUnmap;
  if (mremap(pointer(*source), kLargePage, kLargePage, kFlags, pointer(target)) != MAP_FAILED) {
    set(*source, std::nullopt);
    return Move::kMoved;
  }
  // Only a shortage can pass. An old kernel or a sandbox will always refuse.
  can_move_ = errno == ENOMEM;
  // The system unmaps the target first, and may have failed after that.
  if (advise(target, target + kLargePage, MADV_NORMAL) == 0) return Move::kNotMoved;
  void* const again =
      mmap(pointer(target), kLargePage, PROT_READ | PROT_WRITE, kAnonymous | kFixedNoReplace, -1, 0);
  return again == pointer(target) ? Move::kNotMoved : Move::kTargetLost;
}

int64_t Arena::take(int64_t bytes, int64_t wanted, std::vector<Range>* dirty) {
  int64_t begin = free_.take(bytes).value_or(0);
  bool has_too_many_addresses = false;
  if (!begin) {
    const bool sparingly = addresses_are_scarce();
    if (!(begin = extend(bytes, sparingly))) {
      release_spare(0);
      unmap_unused();
      if (!(begin = extend(bytes, true))) return 0;
    }
    has_too_many_addresses = sparingly || mapped_ > 4 * (held_ + bytes + kExtension);
  }

  const int64_t end = begin + bytes, held_before = held_;
  const auto with_block = [&](int64_t at, Page page) {
    return Page{page.used + std::min(end, at + kLargePage) - std::max(begin, at), page.blocks + 1,
                page.is_punched};
  };
  const auto note_dirty = [&](int64_t at) { dirty ? dirty->push_back({at, at + kLargePage}) : void(); };
  // The block's own spare pages are claimed first, so that they are not moved away.
  std::vector<int64_t> missing;
  for (int64_t at = round_down(begin, kLargePage); at < end; at += kLargePage) {
    const auto found = pages_.find(at);
    if (found == pages_.end()) {
      missing.push_back(at);
      continue;
    }
    Page page = with_block(at, found->second);
    if (page.is_punched && held_ - found->second.held() + kLargePage <= wanted) {
      page.is_punched = false;
      advise(at, at + kLargePage, usual_advice_);
    }
    set(at, page);
    note_dirty(at);
  }
  for (const int64_t at : missing) {
    set(at, with_block(at, {}));
    const Move move = move_spare_to(at);
    if (move == Move::kTargetLost) return 0;  // the block's addresses are never used again
    if (move == Move::kMoved) note_dirty(at);
  }
  if (held_ > held_before) release_unused(wanted);
  if (has_too_many_addresses) unmap_unused();
  return begin;
}

void Arena::give_back(int64_t begin, int64_t bytes) {
  const int64_t end = begin + bytes;
  free_.add(begin, bytes);
  for (int64_t at = round_down(begin, kLargePage); at < end; at += kLargePage) {
    Page page = pages_.at(at);
    page.used -= std::min(end, at + kLargePage) - std::max(begin, at);
    --page.blocks;
    set(at, page);
    if (!page.is_punched) continue;
    if (page.blocks > 0) {
      punch(at);
    } else if (advise(at, at + kLargePage, MADV_DONTNEED) == 0) {
      advise(at, at + kLargePage, usual_advice_);
      set(at, std::nullopt);
    }
  }
}

void Arena::punch(int64_t page) {
  free_.for_each_within(page, page + kLargePage, [](int64_t begin, int64_t end) {
    advise(round_up(begin, page_bytes()), round_down(end, page_bytes()), MADV_DONTNEED);
  });
}

void Arena::release_spare(int64_t wanted) {
  for (std::optional<int64_t> page; held_ > wanted && (page = spare());) {
    if (advise(*page, *page + kLargePage, MADV_DONTNEED) != 0) return;  // the process has locked its memory
    set(*page, std::nullopt);
  }
}

void Arena::release_unused(int64_t wanted) {
  release_spare(wanted);
  while (held_ > wanted && !unfull_.empty() && !spare()) {
    const int64_t at = unfull_.begin()->second;
    Page page = pages_.at(at);
    page.is_punched = true;
    // Otherwise the system would soon make it a whole huge page again.
    if (split_.size() < most_split_) split_.insert(at);
    if (split_.count(at)) advise(at, at + kLargePage, MADV_NOHUGEPAGE);
    punch(at);
    set(at, page);
  }
}

void Arena::unmap_unused() {
  std::vector<Range> holes;
  free_.for_each_within(0, INT64_MAX, [&](int64_t begin, int64_t end) { holes.push_back({begin, end}); });
  for (const Range& hole : holes) {
    int64_t kept_from = hole.begin;
    free_.remove(hole.begin);
    for (int64_t at = round_up(hole.begin, kLargePage); at + kLargePage <= hole.end; at += kLargePage) {
      const int64_t first = at;
      while (at + kLargePage <= hole.end && !pages_.count(at)) at += kLargePage;
      if (!unmap(first, at)) continue;
      for (int64_t gone = first; gone < at; gone += kLargePage) split_.erase(gone);
      mapped_ -= at - first;
      free_.add(kept_from, first - kept_from);
      kept_from = at;
    }
    free_.add(kept_from, hole.end - kept_from);
  }
}

}  // namespace stepkit::memory
