// Proposes which buffers to recompute, at a price for each byte that is held instead.
#pragma once

#include "budget/planner/dataflow.h"

namespace stepkit::budget {

// Divides the calls into *segments*. Returns the first call of each, and then the number of calls. A buffer
// that one segment makes and another reads is held, which bounds the bursts of replays. Where possible, a
// segment has at most `1 / parts` of the bytes that could be discarded, and ends where few bytes cross.
Table<int> segments_of(const Dataflow& flow, double parts);

// Divisions like those of segments_of, but into the model's own blocks: one for each level of its tree of
// modules. Recomputing everything inside the blocks gives the plans that checkpointing makes.
std::vector<Table<int>> blocks_of(const Dataflow& flow);

// The choice with the least sum of replayed milliseconds and `price` times the held bytes.
Recomputed cheapest_at(const Dataflow& flow, const Table<int>& segments, double price);

}  // namespace stepkit::budget
