// Proposes which buffers to recompute, at a price for each byte that is held instead.
#pragma once

#include "budget/planner/dataflow.h"

namespace stepkit::budget {

// The first call of each segment, and then the number of calls. What crosses from one segment to another is
// held, which bounds the bursts. Each has at most `1 / parts` of the bytes that could be discarded, and they
// meet where the least crosses.
Table<int> segments_of(const Dataflow& flow, double parts);

// The same, for segments that are the model's own blocks: one set for each level of its tree of modules. With
// everything in them recomputed, they are the plans that checkpointing makes.
std::vector<Table<int>> blocks_of(const Dataflow& flow);

// The choice with the least sum of replayed milliseconds and `price` times the held bytes.
Recomputed cheapest_at(const Dataflow& flow, const Table<int>& segments, double price);

}  // namespace stepkit::budget
