// The inner loops over contiguous memory. They are compiled once for each instruction set.
#pragma once

#include "core/adamw.h"
#include "core/exchange.h"
#include "core/operations.h"

namespace stepkit::cpu {

enum class Stores {
  kCached,
  kStreaming,  // bypass the cache, which saves reading each line before it is overwritten
  kMixed,      // half of each, for processors where neither kind alone fills a core's path to memory
};

// They need no alignment.
template <int N>
struct Pointers {
  char* operand[N];
};

template <class Op>
using MapLoop = void (*)(Pointers<kArity<Op>> at, int64_t count, const Op& op, Stores stores);
template <class Op>
struct MapLoops {
  MapLoop<Op> by_types[1 << 2 * kArity<Op>];  // by type_key
};
template <class... Ops>
struct AllMapLoops : MapLoops<Ops>... {};

using ReduceLoop = double (*)(const char* src, int64_t count, const Reduction& reduction);

// Covers `count` values of an array from `begin`, which is the start of a block.
using ExchangeLoop = void (*)(const Exchange& exchange, Address array, Address residual, uint32_t first_slot,
                              int64_t begin, int64_t count);

struct ExchangeLoops {
  ExchangeLoop run[4][kFloatTypes][Exchange::kStages];  // by log2 of the bits, the array's type, stage
};

struct AdamWLoops {
  // By the weight's type, and whether the moments are bytes. `begin` is the start of a block.
  void (*run[3][2])(const adamw::Tensors&, const adamw::Coefficients&, int64_t begin, int64_t count);
};

struct Loops {
  const char* isa;
  const ExchangeLoops* exchange;
  const AdamWLoops* adamw;
  MapLoop<Copy> copy_bytes;
  Registered<AllMapLoops> map;
  ReduceLoop reduce[4][kFloatTypes][2];  // by Reduction::Kind, component type, whether complex
  // Like checksum_of_piece, at twice the speed. It misses a change of several numbers once in about 2^32
  // times, and a change of one never.
  uint64_t (*quick_checksum)(Address data, int64_t bytes);
};

extern const Loops baseline_loops, avx2_loops, avx512_loops;
extern const ExchangeLoops baseline_exchange, avx2_exchange, avx512_exchange;
extern const AdamWLoops baseline_adamw, avx2_adamw, avx512_adamw;

}  // namespace stepkit::cpu
