// A trace restated as idle gaps, of which enough must be spent off the device to cover each op's excess.
#pragma once

#include <vector>

#include "swap/trace.h"

namespace stepkit::swap {

// A vector that is indexed by int, as ops, buffers and gaps are numbered.
template <class T>
struct Table : std::vector<T> {
  using std::vector<T>::vector;
  T& operator[](int index) { return this->data()[index]; }
  const T& operator[](int index) const { return this->data()[index]; }
  int count() const { return static_cast<int>(this->size()); }
};

// Positions are the ops and then one more, the seam, where the trace starts again. A persistent buffer's gap
// across the seam is split into a tail and a head. If both are chosen it is absent at the seam too.
struct Gap {
  int buffer;
  Bytes size;
  int after;    // the use before, or -1 in a head
  int before;   // the use after, or the seam in a tail
  int written;  // the last write or the birth, at or before `after`; -1 if there is none
  int twin;     // a head's tail or a tail's head; else -1
  bool constant;

  bool is_head() const { return after < 0; }
  bool is_tail() const { return twin >= 0 && !is_head(); }
};

struct Problem {
  // Throws BudgetError if some op cannot fit.
  Problem(const Trace& trace, Limits limits, Link link);

  // Counting on into the next repetition.
  int next_use(const Gap& gap) const { return gap.is_tail() ? seam + 1 + gaps[gap.twin].before : gap.before; }

  Limits limits;
  Link link;
  int seam;
  Table<Gap> gaps;              // each buffer's in order
  std::vector<int> persistent;  // without those that no op uses, if there is an excess
  // By position:
  Table<double> ms;
  Table<double> start_ms;  // without stalls
  Table<Bytes> other;
  Table<Bytes> excess;
  Table<Bytes> born;
  Table<Bytes> dying;
  Table<Bytes> idle_constant;
  Bytes persistent_bytes = 0;
  bool fits = true;
};

// For each gap, whether its buffer leaves the device.
using Choice = Table<char>;

}  // namespace stepkit::swap
