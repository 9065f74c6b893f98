// The inner loops over contiguous memory. loops.cpp is compiled once for each instruction set.
#pragma once

#include <cstdint>

#include "core/elements.h"

namespace stepkit::cpu {

enum class Stores {
  kCached,
  kStreaming,  // bypass the cache, which saves reading each line before it is overwritten
  kMixed,      // half of each, for processors where neither kind alone fills a core's path to memory
};

// Pointers need no alignment.
using MapLoop = void (*)(char* dst, const char* src, int64_t count, double value, Stores stores);
using ReduceLoop = double (*)(const char* src, int64_t count, const Reduction& reduction);

struct Loops {
  const char* isa;
  MapLoop copy_bytes;
  MapLoop map[3][kFloatTypes][kFloatTypes];  // by Transform::Kind, target type, source type
  ReduceLoop reduce[4][kFloatTypes][2];      // by Reduction::Kind, component type, whether complex
};

extern const Loops baseline_loops;
extern const Loops avx2_loops;
extern const Loops avx512_loops;

}  // namespace stepkit::cpu
