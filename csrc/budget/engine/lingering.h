// Restates the saved buffers that outlive their last use, as those of a retained or unused graph do. A
// measured trace calls them persistent, which leaves a plan no choice but to keep or swap them. As
// *lingering* buffers they can be discarded too, as long as a replay could still make them.
//
// That is safe for a graph that dies before the next backward pass, since trials look for unseen writes up to
// then. Later the weights usually change, and the front end would have to recompute all that is discarded. So
// a plan lets buffers linger that long only as a last resort, and the front end then *abandons* them: if the
// program does use one, its replay is checked as any other, and raises an error if its inputs have changed.
#pragma once

#include "budget/engine/recording.h"

namespace stepkit::budget {

enum class Linger {
  kIfMade,         // buffers that die before the next backward pass, and that a call can make
  kUntilBackward,  // all that die before the next backward pass
  kAlways,
};

// Moves such buffers from the `persistent` list of `run`'s trace to its `lingering` list.
Trace with_lingering(Trace trace, const Recording& run, Linger which);
Bytes lingering_bytes(const Trace& trace);

}  // namespace stepkit::budget
