// Compiled once for each instruction set, which STEPKIT_ISA_NAME names. Use nothing here that could leave an
// out-of-line symbol shared with other files, such as the standard containers and algorithms.
#include "cpu/loops.h"

#include <algorithm>
#include <utility>

#include "cpu/simd.h"

namespace stepkit::cpu {
namespace {

constexpr int64_t kLine = 64;

// One core's bandwidth is set by how many cache misses it keeps in flight. Hardware prefetchers follow one
// stream a page and stop at its end, so long runs are walked as four strands with software prefetch.
constexpr int kStrands = 4;
constexpr int64_t kShortestStrand = 4096;  // bytes
constexpr int64_t kPrefetchDistance = 1024;

template <int64_t kBytes>
STEPKIT_INLINE void prefetch(const char* p) {
  for (int64_t i = 0; i < kBytes; i += kLine) __builtin_prefetch(p + kPrefetchDistance + i);
}

// Applies an operation to one vector of each operand. A step is enough vectors to fill a cache line of each.
template <class Op, class Types, class Indices = std::make_index_sequence<kArity<Op>>>
struct Kernel;

template <class Op, class... T, size_t... I>
struct Kernel<Op, List<T...>, std::index_sequence<I...>> {
  using At = Pointers<kArity<Op>>;
  using A = Arithmetic<T...>;
  static constexpr bool kMovesBytes = (std::is_same_v<T, char> && ...);
  static constexpr int64_t kSizes[] = {sizeof(T)...}, kFirst = kSizes[0], kLast = kSizes[kArity<Op> - 1];
  static constexpr int64_t kLanes = kMovesBytes ? kVectorBytes : kLanesOf<A>;
  static constexpr int64_t kStep = kLine / std::min({int64_t{sizeof(T)}...});
  struct Values {
    Native<A> operand[kArity<Op>];
  };
  decltype(std::declval<Op>().template formula<A>()) formula;

  static STEPKIT_INLINE At advance(At at, int64_t count) { return {{at.operand[I] + count * kSizes[I]...}}; }

  STEPKIT_INLINE Values compute(At at) const {
    if constexpr (kMovesBytes) {
      return {{read<Native<A>>(at.operand[1])}};
    } else {
      Values values{{(kReads<Op, I> ? load<A, T>(at.operand[I]) : Native<A>{})...}};
      formula(values.operand[I]...);
      return values;
    }
  }

  // Only the first operand is aligned, and so can be streamed.
  template <bool kStream>
  static STEPKIT_INLINE void store(At at, const Values& values) {
    if constexpr (kMovesBytes) {
      write<kStream>(at.operand[0], bit_cast<Native<uint64_t>>(values.operand[0]));
    } else {
      ((kWrites<Op, I> ? write<(kStream && I == 0)>(at.operand[I], encode<T, A>(values.operand[I])) : void()),
       ...);
    }
  }

  template <bool kStream>
  STEPKIT_INLINE void map_step(At start, int64_t first) const {
    const At at = advance(start, first);
    ((kStream && I == 0 ? void() : prefetch<kStep * kSizes[I]>(at.operand[I])), ...);
    for (int64_t i = 0; i < kStep; i += kLanes) store<kStream>(advance(at, i), compute(advance(at, i)));
  }

  // Less than a step. The last elements pass through whole vectors on the stack, to round like the others.
  void map_short(At at, int64_t count) const {
    if constexpr (kMovesBytes)
      return void(std::memcpy(at.operand[0], at.operand[1], static_cast<size_t>(count)));
    for (; count >= kLanes; count -= kLanes, at = advance(at, kLanes)) store<false>(at, compute(at));
    if (count == 0) return;
    char padded[kArity<Op>][kVectorBytes] = {};
    const auto n = static_cast<size_t>(count);
    ((kReads<Op, I> && std::memcpy(padded[I], at.operand[I], n * sizeof(T))), ...);
    store<false>({{padded[I]...}}, compute({{padded[I]...}}));
    ((kWrites<Op, I> && std::memcpy(at.operand[I], padded[I], n * sizeof(T))), ...);
  }
};

// Returns how many elements it has done.
template <bool kStreamOdd, class K>
STEPKIT_INLINE int64_t map_strands(const K& kernel, typename K::At at, int64_t count) {
  const int64_t strand = count / (kStrands * K::kStep) * K::kStep;
  if (strand * K::kLast < kShortestStrand) return 0;
  for (int64_t i = 0; i < strand; i += K::kStep) {
    for (int s = 0; s < kStrands; s += 2) {
      kernel.template map_step<false>(at, s * strand + i);
      kernel.template map_step<kStreamOdd>(at, (s + 1) * strand + i);
    }
  }
  return kStrands * strand;
}

// For a list of small arrays, where starting and ending would cost as much as the work. The last vector
// overlaps the one before it, and is computed first, before anything is written.
template <class K>
STEPKIT_INLINE void map_small(const K& kernel, typename K::At at, int64_t count) {
  const int64_t last = count - K::kLanes;
  const auto end = kernel.compute(K::advance(at, last));
  int64_t done = 0;
  for (; done + K::kStep <= last; done += K::kStep) kernel.template map_step<false>(at, done);
  for (; done < last; done += K::kLanes)
    K::template store<false>(K::advance(at, done), kernel.compute(K::advance(at, done)));
  K::template store<false>(K::advance(at, last), end);
}

template <class Op, class Types, class K = Kernel<Op, Types>>
void map(typename K::At at, int64_t count, const Op& op, Stores stores) {
  const K kernel{op.template formula<typename K::A>()};
  if (stores == Stores::kCached && count >= K::kLanes && count * K::kLast < kStrands * kShortestStrand)
    return map_small(kernel, at, count);
  const auto to_line = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(at.operand[0]) % kLine);
  const bool aligns = count * K::kFirst >= kShortestStrand && to_line % K::kFirst == 0;
  if (aligns) {
    const int64_t head = to_line / K::kFirst;
    kernel.map_short(at, head);
    at = K::advance(at, head);
    count -= head;
  }
  int64_t done = 0;
  if (kReads<Op, 0> || !aligns || stores == Stores::kCached) {
    done = map_strands<false>(kernel, at, count);
  } else if constexpr (!kReads<Op, 0>) {
    if (stores == Stores::kMixed) {
      done = map_strands<true>(kernel, at, count);
    } else {
      for (; done + K::kStep <= count; done += K::kStep) kernel.template map_step<true>(at, done);
    }
    finish_streaming();
  }
  for (; done + K::kStep <= count; done += K::kStep) kernel.template map_step<false>(at, done);
  kernel.map_short(K::advance(at, done), count - done);
}

// Elements are widened to float64 first: float32 squares overflow, and float32 sums drift within 100 terms.
template <Reduction::Kind kKind, class S>
double reduce(const char* src, int64_t count, const Reduction& reduction) {
  constexpr int64_t kBytes = kLanesOf<double> * sizeof(S);
  // Two totals a strand hide the latency of the additions.
  constexpr int kTotals = 2 * kStrands;
  constexpr int64_t kStride = 2 * kBytes > kLine ? 2 * kBytes : kLine;
  Native<double> totals[kTotals] = {};
  const auto add = [&](int total, const char* p) __attribute__((always_inline)) {
    totals[total] = accumulate<kKind>(totals[total], load<double, S>(p), reduction);
  };
  const auto add_strands = [&](const char* p, int64_t apart) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int s = 0; s < kStrands; ++s, p += apart) {
      prefetch<kStride>(p);
      for (int64_t i = 0; i < kStride; i += 2 * kBytes) {
        add(2 * s, p + i);
        add(2 * s + 1, p + i + kBytes);
      }
    }
  };

  const int64_t bytes = count * static_cast<int64_t>(sizeof(S));
  const int64_t strand = bytes / (kStrands * kStride) * kStride;
  const bool far_apart = strand >= kShortestStrand;
  for (int64_t i = 0; i < strand; i += kStride) {
    add_strands(src + (far_apart ? i : i * kStrands), far_apart ? strand : kStride);
  }
  int64_t done = kStrands * strand;
  for (; done + 4 * kBytes <= bytes; done += 4 * kBytes) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) add(i, src + done + i * kBytes);
  }
  if (bytes >= 4 * kBytes) {
    // The last four vectors, without what has been counted: no branch depends on the length.
    Native<double> lane;
    for (int i = 0; i < kLanesOf<double>; ++i) lane[i] = i;
    const auto counted = static_cast<double>((done - bytes + 4 * kBytes) / static_cast<int64_t>(sizeof(S)));
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i, lane += kLanesOf<double>) {
      const Native<double> x = load<double, S>(src + bytes - (4 - i) * kBytes);
      totals[4 + i] = accumulate<kKind>(totals[4 + i], lane < counted ? Native<double>{} : x, reduction);
    }
    done = bytes;
  }
  for (; done + kBytes <= bytes; done += kBytes) add(0, src + done);
  if (done < bytes) {
    char last[kBytes] = {};
    std::memcpy(last, src + done, static_cast<size_t>(bytes - done));
    add(1, last);
  }

#pragma GCC unroll 8
  for (int i = kTotals - 1; i > 0; --i) {
    Native<double>& into = totals[(i - 1) / 2];
    into = kKind == Reduction::kLargest ? larger(into, totals[i]) : into + totals[i];
  }
  double total = 0;
  for (int lane = 0; lane < kLanesOf<double>; ++lane) total = combine(kKind, total, totals[0][lane]);
  return total;
}

// For what needs pow or hypot on every element.
template <Reduction::Kind kKind, class S, int kParts>
double reduce_by_lane(const char* src, int64_t count, const Reduction& reduction) {
  constexpr int64_t kBytes = kLanesOf<double> * sizeof(S);
  double total = 0;
  for (int64_t left = count * kParts * static_cast<int64_t>(sizeof(S)); left > 0;
       left -= kBytes, src += kBytes) {
    char padded[kBytes] = {};
    if (left < kBytes) std::memcpy(padded, src, static_cast<size_t>(left));
    const Native<double> x = load<double, S>(left < kBytes ? padded : src);
    for (int lane = 0; lane < kLanesOf<double>; lane += kParts) {
      total = accumulate<kKind>(total, kParts == 1 ? x[lane] : modulus(x[lane], x[lane | 1]), reduction);
    }
  }
  return total;
}

template <class S>
double reduce_complex_squares(const char* src, int64_t count, const Reduction& reduction) {
  return reduce<Reduction::kSquares, S>(src, 2 * count, reduction);
}

template <class Op, class... Types>
constexpr void add_operation(MapLoops<Op>& loops, List<Types...>) {
  ((loops.by_types[type_key(Types{})] = map<Op, Types>), ...);
}

template <class... Ops>
constexpr void add_operations(AllMapLoops<Ops...>& loops) {
  (add_operation<Ops>(loops, typename Ops::Types{}), ...);
}

template <class T>
constexpr void add_reductions(Loops& loops) {
  constexpr int t = ordinal(kDTypeOf<T>);
  loops.reduce[Reduction::kSquares][t][0] = reduce<Reduction::kSquares, T>;
  loops.reduce[Reduction::kSquares][t][1] = reduce_complex_squares<T>;
  loops.reduce[Reduction::kMagnitudes][t][0] = reduce<Reduction::kMagnitudes, T>;
  loops.reduce[Reduction::kMagnitudes][t][1] = reduce_by_lane<Reduction::kMagnitudes, T, 2>;
  loops.reduce[Reduction::kLargest][t][0] = reduce<Reduction::kLargest, T>;
  loops.reduce[Reduction::kLargest][t][1] = reduce_by_lane<Reduction::kLargest, T, 2>;
  loops.reduce[Reduction::kPowers][t][0] = reduce_by_lane<Reduction::kPowers, T, 1>;
  loops.reduce[Reduction::kPowers][t][1] = reduce_by_lane<Reduction::kPowers, T, 2>;
}

// The products of each lane's two halves.
STEPKIT_INLINE Native<uint64_t> multiply_halves(Native<uint64_t> v) {
#if defined(__AVX512F__)
  return bit_cast<Native<uint64_t>>(_mm512_mul_epu32(bit_cast<__m512i>(v), bit_cast<__m512i>(v >> 32)));
#elif defined(__AVX2__)
  return bit_cast<Native<uint64_t>>(_mm256_mul_epu32(bit_cast<__m256i>(v), bit_cast<__m256i>(v >> 32)));
#else
  return (v & 0xffffffff) * (v >> 32);
#endif
}

// Each word is mixed with a key, which is not linear in its position, or evenly spaced changes could cancel.
// The end is padded to a whole line, so every vector width agrees.
uint64_t quick_checksum(Address address, int64_t bytes) {
  constexpr uint64_t kKeyStep = 0x9e3779b97f4a7c15;
  constexpr int kLanes = kLanesOf<uint64_t>, kLineBytes = 64;
  Native<uint64_t> sums{}, keys{};
  for (int lane = 0; lane < kLanes; ++lane) keys[lane] = kKeyStep * static_cast<uint64_t>(lane + 1);
  const auto add_line = [&](const char* line) {
    for (int at = 0; at < kLineBytes; at += kVectorBytes, keys += kKeyStep * kLanes) {
      const Native<uint64_t> mixed = read<Native<uint64_t>>(line + at) ^ (keys + multiply_halves(keys));
      sums += multiply_halves(mixed) + mixed;
    }
  };
  const auto* data = reinterpret_cast<const char*>(address);
  for (; bytes >= kLineBytes; bytes -= kLineBytes, data += kLineBytes) add_line(data);
  char last[kLineBytes] = {};
  add_line(static_cast<const char*>(std::memcpy(last, data, static_cast<size_t>(bytes))));
  uint64_t total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += sums[lane];
  return total;
}

// Evaluated at compile time: no code built for this instruction set may run before it is chosen.
constexpr Loops make_loops() {
  Loops loops{
      STEPKIT_ISA_NAME, &STEPKIT_ISA_EXCHANGE, &STEPKIT_ISA_ADAMW, map<Copy, List<char, char>>, {}, {},
      quick_checksum};
  add_operations(loops.map);
  add_reductions<Float16>(loops);
  add_reductions<BFloat16>(loops);
  add_reductions<float>(loops);
  add_reductions<double>(loops);
  return loops;
}

}  // namespace

constexpr Loops STEPKIT_ISA_LOOPS = make_loops();

}  // namespace stepkit::cpu
