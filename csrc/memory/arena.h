// Address space for large blocks, in which physical memory follows the blocks.
//
// Memory is held in large pages, each of which knows how much of it is in use. An unused one is *spare*. When
// a new block lies where there is no memory, spare pages are moved there. So a hole of the wrong size costs
// only addresses, and a repeated step takes no page faults.
#pragma once

#include <bitset>
#include <set>
#include <tuple>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "memory/free_list.h"
#include "memory/heap.h"

namespace stepkit::memory {

struct Range {
  int64_t begin, end;
};

// One thread at a time may call it.
class Arena {
 public:
  Arena();

  // Returns the block's address, or 0 if the system refuses. `wanted` is the most memory that the arena
  // should then hold. `dirty`, if given, receives the ranges that may not be zero, which can reach past the
  // block.
  int64_t take(int64_t bytes, int64_t wanted, std::vector<Range>* dirty);
  void give_back(int64_t address, int64_t bytes);

  // Each gives memory back to the system until at most `wanted` bytes are held, or there is no more to give.
  void release_spare(int64_t wanted);
  // This one also punches out the unused parts of pages, after which they are slower to use.
  void release_unused(int64_t wanted);
  // Gives back the addresses that have neither a block nor memory.
  void unmap_unused();

  // An upper bound: the system gives a page only when it is first touched.
  int64_t held_bytes() const { return held_; }

 private:
  struct Page {
    int64_t used = 0;
    int64_t last_change = 0;  // by `clock_`
    // Its small pages that have no memory. A later block there takes a fault for each.
    std::bitset<kLargePage / 4096> punched{};
    bool is_split = false;          // it has been punched, and so is no huge page
    bool has_unused_memory = true;  // false if no block has left it since it was last punched

    int64_t held() const;
    // Pages are punched in this order: those with much to give first, and of those the longest unchanged,
    // whose holes are the least likely to be used next.
    std::tuple<bool, int64_t> punching_order() const;
  };

  int64_t extend(int64_t bytes, bool sparingly);
  void set(int64_t address, std::optional<Page> page);
  std::optional<int64_t> spare() const {
    return spare_.empty() ? std::nullopt : std::optional(*spare_.rbegin());
  }
  enum class Move { kMoved, kNotMoved, kTargetLost };
  Move move_spare_to(int64_t target);
  void punch(int64_t address);

  const int usual_advice_;  // to madvise, for pages that are not punched
  FreeList free_;
  std::unordered_map<int64_t, Page> pages_;  // those that have memory, by address
  std::set<int64_t> spare_;
  std::set<std::pair<std::tuple<bool, int64_t>, int64_t>> to_punch_;  // the order and the address
  int64_t clock_ = 0;
  int64_t held_ = 0;
  int64_t mapped_ = 0;
  bool can_move_ = true;
  // Pages that may be a mapping of their own. The system limits how many mappings a process has.
  std::unordered_set<int64_t> split_;
  size_t most_split_;
};

}  // namespace stepkit::memory
