#include "core/overlap.h"

#include <algorithm>
#include <cstdlib>

namespace stepkit {
namespace {

// How many neighbours a target is compared with. Dense targets need one; the limit keeps the cost linear when
// thousands of strided views interleave.
constexpr size_t kNeighbours = 16;
constexpr int kSearchSteps = 1024;

// Decides whether some sum of stride * x, each x in [0, most], lies in an interval.
class SumSearch {
 public:
  void add(int64_t stride, int64_t most) {
    stride = std::abs(stride);
    if (stride == 0) return;
    reach_ += stride * most;
    int i = 0;
    while (i < count_ && terms_[i].stride > stride) ++i;
    if (i < count_ && terms_[i].stride == stride) {
      terms_[i].most += most;
      return;
    }
    std::copy_backward(terms_ + i, terms_ + count_, terms_ + count_ + 1);
    terms_[i] = {stride, most};
    ++count_;
  }

  bool reaches(int64_t low, int64_t high) { return search(0, reach_, low, high); }

 private:
  bool search(int i, int64_t reach, int64_t low, int64_t high) {
    if (high < 0 || low > reach) return false;
    if (i == count_) return true;
    const auto [stride, most] = terms_[i];
    const int64_t rest = reach - stride * most;
    const int64_t first = low <= rest ? 0 : (low - rest + stride - 1) / stride;
    for (int64_t x = first; x <= std::min(most, high / stride) && ++steps_ <= kSearchSteps; ++x) {
      if (search(i + 1, rest, low - x * stride, high - x * stride)) return true;
    }
    return false;
  }

  struct Term {
    int64_t stride;
    int64_t most;
  };
  Term terms_[2 * kMaxDims];  // by falling stride
  int count_ = 0;
  int steps_ = 0;
  int64_t reach_ = 0;
};

}  // namespace

// Counting this region's bytes up from its first and the other's down from its last, a shared byte is a sum
// of both regions' strides that spans the distance between those two.
bool Region::meets(const Region& other) const {
  if (run_ == 0 || other.run_ == 0) return false;
  SumSearch sums;
  for (const Region* r : {this, &other}) {
    for (int i = 0; i < r->ndim_; ++i) sums.add(r->dims_[i].*r->stride_, r->dims_[i].size - 1);
  }
  const auto distance = static_cast<int64_t>(other.end_ - 1 - begin_);
  return sums.reaches(distance - (run_ - 1) - (other.run_ - 1), distance);
}

// Two elements collide if a step forward along one axis, with steps either way along those inside it, moves
// by less than an element.
bool Region::overlaps_itself() const {
  int64_t inner_reach = 0;
  for (int axis = 0; axis < ndim_; ++axis) {
    const int64_t stride = std::abs(dims_[axis].*stride_);
    if (stride < inner_reach + run_) {
      SumSearch sums;
      sums.add(stride, dims_[axis].size - 2);
      for (int i = 0; i < axis; ++i) sums.add(dims_[i].*stride_, 2 * (dims_[i].size - 1));
      if (sums.reaches(inner_reach - stride - (run_ - 1), inner_reach - stride + (run_ - 1))) return true;
    }
    inner_reach += stride * (dims_[axis].size - 1);
  }
  return false;
}

TargetIndex::TargetIndex(const Batch& batch) : batch_(batch) {
  const Segment* segments = batch.segments().data();
  order_.reserve(batch.segments().size());
  for (uint32_t i = 0; i < batch.segments().size(); ++i) {
    if (segments[i].count > 0) order_.push_back(i);
  }
  // Batch::add makes target strides positive, so dst is a target's lowest address. Allocators hand out long
  // rising runs, which suit a merge sort.
  const auto lower = [segments](uint32_t a, uint32_t b) { return segments[a].dst < segments[b].dst; };
  if (!std::is_sorted(order_.begin(), order_.end(), lower))
    std::stable_sort(order_.begin(), order_.end(), lower);
}

std::optional<std::pair<size_t, size_t>> TargetIndex::find_clash() const {
  std::vector<uint32_t> open;  // earlier targets that may reach the current one
  Address reach = 0;
  for (const uint32_t index : order_) {
    const Region current = region(index);
    if (!batch_.segments()[index].dense() && current.overlaps_itself()) return {{index, index}};
    if (current.begin() >= reach) open.clear();
    for (const uint32_t other : open) {
      if (current.overlaps(region(other))) return {{std::min(index, other), std::max(index, other)}};
    }
    if (open.size() == kNeighbours) {
      open.erase(std::min_element(open.begin(), open.end(), [this](uint32_t a, uint32_t b) {
        return region(a).end() < region(b).end();
      }));
    }
    open.push_back(index);
    reach = std::max(reach, current.end());
  }
  return std::nullopt;
}

std::optional<size_t> TargetIndex::find(const Region& other) const {
  auto next = std::partition_point(order_.begin(), order_.end(), [&](uint32_t index) {
    return batch_.segments()[index].dst < other.end();
  });
  for (size_t seen = 0; next != order_.begin() && seen < kNeighbours; ++seen) {
    if (region(*--next).overlaps(other)) return *next;
  }
  return std::nullopt;
}

}  // namespace stepkit
