// Whether arrays share memory. Every "yes" is certain. Deciding this for arbitrary strides is NP-hard, so the
// search is bounded and an undecided case counts as "yes"; interleaved views such as x[0::2] and x[1::2]
// pass.
#pragma once

#include <optional>

#include "core/batch.h"

namespace stepkit {

// The bytes that one operand of a segment touches.
class Region {
 public:
  Region(Address data, int64_t count, DType dtype)
      : begin_(data),
        end_(data + static_cast<Address>(count * item_size(dtype))),
        run_(count * item_size(dtype)) {}

  template <int N>
  Region(const Batch<N>& batch, const Segment<N>& s, int operand)
      : Region(s.data[operand], s.dense() ? s.count : 1, s.type[operand]) {
    dims_ = batch.dims(s), ndim_ = s.ndim, operand_ = operand;
    for (int i = 0; i < ndim_; ++i) {
      const int64_t reach = stride(i) * (dims_[i].size - 1);
      (reach < 0 ? begin_ : end_) += static_cast<Address>(reach);
    }
  }

  Address begin() const { return begin_; }
  Address end() const { return end_; }
  bool overlaps(const Region& other) const {
    return begin_ < other.end_ && other.begin_ < end_ && shares_a_byte(other);
  }
  bool overlaps_itself() const;

 private:
  int64_t stride(int axis) const { return dims_[axis].stride[operand_]; }
  bool shares_a_byte(const Region& other) const;

  Address begin_;
  Address end_;
  int64_t run_;  // contiguous bytes at each position
  const Dim* dims_ = nullptr;
  int ndim_ = 0;
  int operand_ = 0;
};

// An array that is written.
struct Target {
  size_t segment;
  size_t operand;
};

// The first kWritten operands of a batch's segments, in address order.
template <int N, uint32_t kWritten>
class TargetIndex {
 public:
  explicit TargetIndex(const Batch<N>& batch) : batch_(batch) {
    order_.reserve(batch.segments.size() * kWritten);
    for (uint32_t i = 0; i < batch.segments.size() * kWritten; ++i) {
      if (segment(i).count > 0) order_.push_back(i);
    }
    // Allocators hand out long rising runs, which suit a merge sort.
    const auto lower = [this](uint32_t a, uint32_t b) { return begin(a) < begin(b); };
    if (!std::is_sorted(order_.begin(), order_.end(), lower))
      std::stable_sort(order_.begin(), order_.end(), lower);
  }

  // Two targets that overlap, the earlier first; the same one twice if it overlaps itself.
  std::optional<std::pair<Target, Target>> find_clash() const {
    std::vector<uint32_t> open;  // earlier targets that may reach the current one
    const auto ends_sooner = [this](uint32_t a, uint32_t b) { return region(a).end() < region(b).end(); };
    Address reach = 0;
    for (const uint32_t i : order_) {
      const Region current = region(i);
      if (!segment(i).dense() && current.overlaps_itself()) return {{target(i), target(i)}};
      if (current.begin() >= reach) open.clear();
      for (const uint32_t other : open) {
        if (current.overlaps(region(other)))
          return {{target(std::min(i, other)), target(std::max(i, other))}};
      }
      if (open.size() == kNeighbours) open.erase(std::min_element(open.begin(), open.end(), ends_sooner));
      open.push_back(i);
      reach = std::max(reach, current.end());
    }
    return std::nullopt;
  }

  std::optional<Target> find(const Region& other) const {
    const auto starts_before_end = [&](uint32_t i) { return begin(i) < other.end(); };
    auto next = std::partition_point(order_.begin(), order_.end(), starts_before_end);
    for (size_t seen = 0; next != order_.begin() && seen < kNeighbours; ++seen) {
      if (region(*--next).overlaps(other)) return target(*next);
    }
    return std::nullopt;
  }

 private:
  // How many neighbours a target is compared with. Dense targets need one; the limit keeps the cost linear
  // when thousands of strided views interleave.
  static constexpr size_t kNeighbours = 16;

  static Target target(uint32_t i) { return {i / kWritten, i % kWritten}; }
  const Segment<N>& segment(uint32_t i) const { return batch_.segments[i / kWritten]; }
  Region region(uint32_t i) const { return {batch_, segment(i), static_cast<int>(i % kWritten)}; }
  // The first operand's strides are positive.
  Address begin(uint32_t i) const { return i % kWritten == 0 ? segment(i).data[0] : region(i).begin(); }

  const Batch<N>& batch_;
  std::vector<uint32_t> order_;
};

}  // namespace stepkit
