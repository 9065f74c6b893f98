// Element-wise kernels. One block takes one tile: they share nothing, and the hardware balances the load.
#include "cuda/elements.cuh"
#include "cuda/kernels.h"
#include "cuda/runtime.h"
#include "cuda/table.cuh"

namespace stepkit::cuda {
namespace {

// A map turns a target and a source element into a new target element.
template <template <class> class Op, class D, class S>
struct Converting {
  using Target = D;
  using Source = S;
  using A = Arithmetic<D, S>;
  static constexpr bool kReadsTarget = Op<A>::kReadsTarget;
  Op<A> op;

  __device__ explicit Converting(double value) : op(value) {}
  __device__ __forceinline__ D operator()(D target, S source) const {
    return encode<D>(op(decode<A>(target), decode<A>(source)));
  }
};

template <class Bits>
struct Copying {
  using Target = Bits;
  using Source = Bits;
  static constexpr bool kReadsTarget = false;

  __device__ explicit Copying(double) {}
  __device__ __forceinline__ Bits operator()(Bits, Bits source) const { return source; }
};

template <class Map>
constexpr int kWidest = sizeof(typename Map::Target) > sizeof(typename Map::Source)
                            ? sizeof(typename Map::Target)
                            : sizeof(typename Map::Source);
template <class Map>
constexpr int kLanes = kPackBytes / kWidest<Map>;
template <class Map>
constexpr int kTile = kThreads * kLoads * kLanes<Map>;

// Maps up to kThreads * kDepth packs of N elements. Neighbouring threads take neighbouring packs.
template <int N, int kDepth, class Map, class D, class S>
__device__ __forceinline__ void map_packs(const Map& map, D* dst, const S* src, int packs) {
  Words<D, N> targets[kDepth] = {};
  Words<S, N> sources[kDepth] = {};
#pragma unroll
  for (int k = 0; k < kDepth; ++k) {
    const int i = k * kThreads + static_cast<int>(threadIdx.x);
    if (i >= packs) continue;
    sources[k] = reinterpret_cast<const Words<S, N>*>(src)[i];
    if (Map::kReadsTarget) targets[k] = reinterpret_cast<const Words<D, N>*>(dst)[i];
  }
#pragma unroll
  for (int k = 0; k < kDepth; ++k) {
    const int i = k * kThreads + static_cast<int>(threadIdx.x);
    if (i >= packs) continue;
    Pack<D, N> target = unpack<D, N>(targets[k]);
    const Pack<S, N> source = unpack<S, N>(sources[k]);
#pragma unroll
    for (int lane = 0; lane < N; ++lane) target.lanes[lane] = map(target.lanes[lane], source.lanes[lane]);
    reinterpret_cast<Pack<D, N>*>(dst)[i] = target;
  }
}

template <class Map, class D, class S>
__device__ __forceinline__ void map_tile(const Map& map, D* dst, const S* src, int count) {
  constexpr int N = kLanes<Map>;
  const int head = elements_to_alignment<N>(dst);
  if (head >= count || head != elements_to_alignment<N>(src)) {
#pragma unroll 1
    for (int done = 0; done < count; done += kThreads * kNarrowLoads) {
      map_packs<1, kNarrowLoads>(map, dst + done, src + done, count - done);
    }
    return;
  }
  const int packs = (count - head) / N;
  map_packs<N, kLoads>(map, dst + head, src + head, packs);
  // The few elements before and after the packs.
  const int thread = static_cast<int>(threadIdx.x);
  const int i = thread < head ? thread : thread + packs * N;
  if (i < count) dst[i] = map(Map::kReadsTarget ? dst[i] : D{}, src[i]);
}

// Returns false if there is nothing to do, as when clipping finds the norm small enough.
__device__ __forceinline__ bool read_value(const Transform& op, double& value) {
  value = op.device_value ? load_float(op.device_value, op.device_value_type) : op.value;
  return !op.device_value || value != 1;
}

// With no bound, which 0 stands for, the compiler holds a load of float64 targets back to save registers.
template <class Map>
constexpr int kFewestBlocks = Map::kReadsTarget && kWidest<Map> == 8 ? kBlocksPerMultiprocessor : 0;

template <class Map, class T>
__global__ void __launch_bounds__(kThreads, kFewestBlocks<Map>)
    map_dense(const __grid_constant__ T table, const Transform op) {
  using D = typename Map::Target;
  using S = typename Map::Source;
  double value;
  if (!read_value(op, value)) return;
  const Tile tile = table.locate(table.entry_of(blockIdx.x), blockIdx.x, kTile<Map>);
  D* dst = reinterpret_cast<D*>(table.dst[tile.entry]) + tile.begin;
  if (const S* src = reinterpret_cast<const S*>(table.src[tile.entry])) {
    map_tile(Map(value), dst, src + tile.begin, tile.count);
  } else {
    for (int i = static_cast<int>(threadIdx.x); i < tile.count; i += kThreads) dst[i] = D{};
  }
}

template <class Map>
__global__ void __launch_bounds__(kThreads)
    map_strided(const __grid_constant__ StridedTable table, const Transform op) {
  using D = typename Map::Target;
  using S = typename Map::Source;
  double value;
  if (!read_value(op, value)) return;
  const Map map(value);
  const Tile tile = table.locate(table.entry_of(blockIdx.x), blockIdx.x, kStridedTile);
  const Address src = table.src[tile.entry];
#pragma unroll 1
  for (int i = static_cast<int>(threadIdx.x); i < tile.count; i += kThreads) {
    const Offsets at = table.offsets(tile.entry, tile.begin + i);
    const Address dst = table.dst[tile.entry] + at.dst;
    store(dst, src ? map(Map::kReadsTarget ? load<D>(dst) : D{}, load<S>(src + at.src)) : D{});
  }
}

template <class Map, class M>
void run(const M& members, const Transform& op, Stream stream) {
  if (members.group.dense) {
    constexpr bool kCommon = kWidest<Map> == 2 || kWidest<Map> == 4;
    members.template fill_dense<true, kCommon>(kTile<Map>, [&](const auto& table) {
      launch(map_dense<Map, std::decay_t<decltype(table)>>, table.tiles(), kThreads, stream, table, op);
    });
  } else {
    members.template fill<StridedTable>(kStridedTile, true, [&](const StridedTable& table) {
      launch(map_strided<Map>, table.tiles(), kThreads, stream, table, op);
    });
  }
}

template <class M>
void run_copying(const M& members, const Transform& op, Stream stream) {
  switch (item_size(members.group.dst_type)) {
    case 1:
      return run<Copying<uint8_t>>(members, op, stream);
    case 2:
      return run<Copying<uint16_t>>(members, op, stream);
    case 4:
      return run<Copying<uint32_t>>(members, op, stream);
    default:
      return run<Copying<uint64_t>>(members, op, stream);
  }
}

template <class D, class S, class M>
void run_converting(const M& members, const Transform& op, Stream stream) {
  if (op.kind == Transform::kScale) return run<Converting<Scale, D, S>>(members, op, stream);
  if (op.kind == Transform::kLerp) return run<Converting<Lerp, D, S>>(members, op, stream);
  if constexpr (std::is_same_v<D, S>) run<Converting<Clamp, D, S>>(members, op, stream);
}

}  // namespace

void transform(const Batch& batch, const Transform& op, Queue queue) {
  const DeviceScope scope(queue.device);
  const auto group_of = [&](const Segment& s) {
    if (s.device != queue.device || s.count == 0 || (op.copies() && batch.in_place(s))) return kNoGroup;
    // Any kernel writes zeros for a null source, so those segments join the ones of their own type.
    const DType source = s.src_type == DType::kNone ? s.dst_type : s.src_type;
    return Group{component(s.dst_type), component(source), packable(s)};
  };
  for_each_group(batch, group_of, [&](const auto& members) {
    const Group& group = members.group;
    if (op.copies() && group.dst_type == group.src_type) return run_copying(members, op, queue.stream);
    with_float_type(group.dst_type, [&](auto target) {
      with_float_type(group.src_type, [&](auto source) {
        run_converting<decltype(target), decltype(source)>(members, op, queue.stream);
      });
    });
  });
}

}  // namespace stepkit::cuda
