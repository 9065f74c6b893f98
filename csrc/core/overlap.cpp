#include "core/overlap.h"

#include <algorithm>
#include <cstdlib>

namespace stepkit {
namespace {

constexpr int kSearchSteps = 1 << 16;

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

  // A search that is cut short answers yes, since that leads to a refusal and not to a wrong result.
  bool reaches(int64_t low, int64_t high) { return search(0, reach_, low, high) || steps_ > kSearchSteps; }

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
bool Region::shares_a_byte(const Region& other) const {
  if (run_ == 0 || other.run_ == 0) return false;
  SumSearch sums;
  for (const Region* r : {this, &other}) {
    for (int i = 0; i < r->ndim_; ++i) sums.add(r->stride(i), r->dims_[i].size - 1);
  }
  const auto distance = static_cast<int64_t>(other.end_ - 1 - begin_);
  return sums.reaches(distance - (run_ - 1) - (other.run_ - 1), distance);
}

// Two elements collide if a step forward along one axis, with steps either way along those inside it, moves
// by less than an element.
bool Region::overlaps_itself() const {
  int64_t inner_reach = 0;
  for (int axis = 0; axis < ndim_; ++axis) {
    const int64_t step = std::abs(stride(axis));
    if (step < inner_reach + run_) {
      SumSearch sums;
      sums.add(step, dims_[axis].size - 2);
      for (int i = 0; i < axis; ++i) sums.add(stride(i), 2 * (dims_[i].size - 1));
      if (sums.reaches(inner_reach - step - (run_ - 1), inner_reach - step + (run_ - 1))) return true;
    }
    inner_reach += step * (dims_[axis].size - 1);
  }
  return false;
}

}  // namespace stepkit
