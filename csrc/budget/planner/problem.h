// A trace restated as the gaps in which buffers are idle. A plan moves buffers off the device for enough of
// those gaps to cover each op's *excess*: the bytes by which the op would pass the budget.
#pragma once

#include "budget/trace.h"

namespace stepkit::budget {

// A vector that is indexed by int, as ops, buffers and gaps are numbered.
template <class T>
struct Table : std::vector<T> {
  using std::vector<T>::vector;
  T& operator[](int index) { return this->data()[index]; }
  const T& operator[](int index) const { return this->data()[index]; }
  int count() const { return static_cast<int>(this->size()); }
};

// The time between two uses of a buffer. Positions are the ops and then `wrap`, where the trace starts again.
// A gap across the wrap is split into a *tail*, after the buffer's last use, and a *head*, before its first.
// If both are chosen, the buffer is absent at the wrap too.
struct Gap {
  int buffer;
  Bytes size;
  int after;      // the use before, or -1 in a head
  int before;     // the use after, or `wrap` in a tail
  int written;    // the last write or the allocation, at or before `after`; -1 if there is none
  int twin;       // a head's tail or a tail's head; else -1
  bool constant;  // persistent and never written

  bool is_head() const { return after < 0; }
  bool is_tail() const { return twin >= 0 && !is_head(); }
};

struct Problem {
  // Throws BudgetError if some op cannot fit.
  Problem(const Trace& trace, Limits limits, Link link);

  // A tail's next use is in the next repetition, past `wrap`.
  int next_use(const Gap& gap) const { return gap.is_tail() ? wrap + 1 + gaps[gap.twin].before : gap.before; }

  Limits limits;
  Link link;
  int wrap;
  Table<Gap> gaps;              // the gaps of any one buffer are in time order
  std::vector<int> persistent;  // includes unused buffers only if everything fits
  // By position:
  Table<double> ms;
  Table<double> start_ms;  // without stalls
  Table<Bytes> other;
  Table<Bytes> excess;  // over the budget, if nothing is swapped
  Table<Bytes> allocated;
  Table<Bytes> freed;
  Table<Bytes> idle_constant;  // bytes of the constant buffers that this op does not use
  Bytes persistent_bytes = 0;
  bool fits = true;
};

// For each gap, whether its buffer leaves the device.
using Choice = Table<char>;

// A time that no plan for `problem` can beat.
double lower_bound_ms(const Problem& problem);

}  // namespace stepkit::budget
