// A best-fit free list over a range of offsets. Adjacent holes are merged.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <tuple>

namespace stepkit {

inline int64_t round_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }
inline int64_t round_down(int64_t value, int64_t unit) { return value / unit * unit; }

class FreeList {
 public:
  void add(int64_t offset, int64_t bytes) {
    if (bytes == 0) return;
    bytes += remove(offset + bytes);
    if (const std::optional<int64_t> before = ending_at(offset)) bytes += remove(offset = *before);
    by_offset_[offset] = bytes;
    by_size_.emplace(bytes, offset);
  }

  // The start of the smallest hole that is large enough. The rest of that hole stays free.
  std::optional<int64_t> take(int64_t bytes) {
    const auto best = by_size_.lower_bound({bytes, 0});
    if (best == by_size_.end()) return std::nullopt;
    const int64_t offset = best->second;
    add(offset + bytes, remove(offset) - bytes);
    return offset;
  }

  // The same, but from either end of one of the smallest few holes: wherever `cost(offset)` is least.
  template <class Cost>
  std::optional<int64_t> take_cheapest(int64_t bytes, Cost cost) {
    constexpr int kMostHoles = 16;
    std::optional<std::tuple<int64_t, int64_t, int64_t>> best;  // the cost, the hole and the offset
    auto hole = by_size_.lower_bound({bytes, 0});
    for (int tried = 0; hole != by_size_.end() && tried < kMostHoles; ++hole, ++tried) {
      for (const int64_t offset : {hole->second, hole->second + hole->first - bytes}) {
        if (const int64_t own = cost(offset); !best || own < std::get<0>(*best))
          best = {own, hole->second, offset};
      }
      if (std::get<0>(*best) == 0) break;
    }
    if (!best) return std::nullopt;
    const auto [least, start, offset] = *best;
    const int64_t end = start + remove(start);
    add(start, offset - start);
    add(offset + bytes, end - offset - bytes);
    return offset;
  }

  // Removes the hole that starts here, and returns its size; 0 if there is none.
  int64_t remove(int64_t offset) {
    const auto hole = by_offset_.extract(offset);
    if (hole) by_size_.erase({hole.mapped(), offset});
    return hole ? hole.mapped() : 0;
  }

  // Calls visit(begin, end) for each hole's part of a range.
  template <class Visit>
  void for_each_within(int64_t begin, int64_t end, Visit visit) const {
    auto hole = by_offset_.upper_bound(begin);
    if (hole != by_offset_.begin()) --hole;
    for (; hole != by_offset_.end() && hole->first < end; ++hole) {
      const int64_t hole_end = hole->first + hole->second;
      if (hole_end > begin) visit(std::max(begin, hole->first), std::min(end, hole_end));
    }
  }

  int64_t largest() const { return by_size_.empty() ? 0 : by_size_.rbegin()->first; }

  // The start of the hole that ends here.
  std::optional<int64_t> ending_at(int64_t end) const {
    auto hole = by_offset_.lower_bound(end);
    if (hole == by_offset_.begin()) return std::nullopt;
    --hole;
    return hole->first + hole->second == end ? std::optional(hole->first) : std::nullopt;
  }

 private:
  std::map<int64_t, int64_t> by_offset_;
  std::set<std::pair<int64_t, int64_t>> by_size_;
};

}  // namespace stepkit
