#include "memory/arena.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include <cerrno>
#include <utility>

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

// The small pages between two offsets into a large page, which are multiples of their size.
std::bitset<kLargePage / 4096> small_pages(int64_t from, int64_t to) {
  std::bitset<kLargePage / 4096> all;
  if (from >= to) return all;
  return all.set() >> (all.size() - static_cast<size_t>((to - from) / page_bytes()))
                          << static_cast<size_t>(from / page_bytes());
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

int64_t Arena::Page::held() const {
  return kLargePage - static_cast<int64_t>(punched.count()) * page_bytes();
}

std::tuple<bool, int64_t> Arena::Page::punching_order() const {
  return {held() - used < kLargePage / 8, last_change};
}

// The only writer of `pages_`, `spare_`, `to_punch_` and `held_`.
void Arena::set(int64_t address, std::optional<Page> page) {
  if (const auto old = pages_.find(address); old != pages_.end()) {
    held_ -= old->second.held();
    spare_.erase(address);
    to_punch_.erase({old->second.punching_order(), address});
    if (!page) pages_.erase(old);
  }
  if (!page) return;
  page->last_change = ++clock_;
  held_ += (pages_[address] = *page).held();
  if (page->used == 0) {
    spare_.insert(address);
  } else if (page->has_unused_memory && page->used < kLargePage) {
    to_punch_.emplace(page->punching_order(), address);
  }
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
  // A block that shares its first and last pages with others leaves the fewest partly used pages. But where
  // those have been punched it would take many faults, and at every step.
  const auto cost_at = [&](int64_t at) {
    const int64_t first = round_down(at, kLargePage), last = round_down(at + bytes - 1, kLargePage);
    const auto cost_of = [&](int64_t address) {
      const auto page = pages_.find(address);
      if (page == pages_.end() || page->second.used == 0) return 1;
      const int64_t from = std::max(at - address, int64_t{0}),
                    to = std::min(at + bytes - address, kLargePage);
      return (page->second.punched & small_pages(round_up(from, page_bytes()), round_down(to, page_bytes())))
                     .any()
                 ? 3
                 : 0;
    };
    return cost_of(first) + (last > first ? (last - first) / kLargePage - 1 + cost_of(last) : 0);
  };
  int64_t begin = free_.take_cheapest(bytes, cost_at).value_or(0);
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
    const int64_t from = std::max(begin, at) - at, to = std::min(end, at + kLargePage) - at;
    page.used += to - from;
    if (page.punched.any())
      page.punched &= ~small_pages(round_down(from, page_bytes()), round_up(to, page_bytes()));
    return page;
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
    set(at, with_block(at, found->second));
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
    page.has_unused_memory = true;
    // An empty page that has been punched starts afresh, so that it can be a huge page again.
    const bool starts_afresh =
        page.used == 0 && page.is_split && advise(at, at + kLargePage, MADV_DONTNEED) == 0;
    if (starts_afresh) advise(at, at + kLargePage, usual_advice_);
    set(at, starts_afresh ? std::nullopt : std::optional(page));
  }
}

// What is freed there later keeps its memory until that is wanted, since the next block often takes its
// place.
void Arena::punch(int64_t address) {
  Page page = pages_.at(address);
  // Otherwise the system would soon make it a whole huge page again.
  if (split_.size() < most_split_) split_.insert(address);
  if (!std::exchange(page.is_split, true) && split_.count(address))
    advise(address, address + kLargePage, MADV_NOHUGEPAGE);
  free_.for_each_within(address, address + kLargePage, [&](int64_t begin, int64_t end) {
    const int64_t from = round_up(begin, page_bytes()), to = round_down(end, page_bytes());
    const auto hole = small_pages(from - address, to - address);
    if ((hole & ~page.punched).any()) advise(from, to, MADV_DONTNEED);
    page.punched |= hole;
  });
  page.has_unused_memory = false;
  set(address, page);
}

void Arena::release_spare(int64_t wanted) {
  for (std::optional<int64_t> page; held_ > wanted && (page = spare());) {
    if (advise(*page, *page + kLargePage, MADV_DONTNEED) != 0) return;  // the process has locked its memory
    set(*page, std::nullopt);
  }
}

void Arena::release_unused(int64_t wanted) {
  release_spare(wanted);
  while (held_ > wanted && !to_punch_.empty() && !spare()) punch(to_punch_.begin()->second);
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
