// Makes the BlockMap of a dense mask, in two steps. The first sorts each mask block by its own
// values. The second, only in a band that has near-inf mask blocks, asks whether every query sees
// something higher. For a bool mask, the second packs the partial mask blocks into bits.
#pragma once

#include "device/mask/bits.cuh"
#include "device/mask/values.cuh"
#include "device/ptx/ordering.cuh"

namespace sdpa_ext::scan {

constexpr int kSide = BlockMap::kScannedSide;
constexpr int kMostThreads = 1024;

// The row of mask blocks that a block works on.
template <class Bits>
struct Band {
  const Bits* batch_head;
  uint8_t* entries;
  Interval queries;
  Sequence sequence;
  Interval seen;  // Holds every key that one of the queries sees.

  SDPA_DEVICE explicit Band(const Scan& scan) {
    const Problem& problem = scan.problem;
    const int band = blockIdx.x % scan.plan.bands;
    const int head = blockIdx.x / scan.plan.bands % scan.plan.heads;
    const int batch = blockIdx.x / scan.plan.bands / scan.plan.heads;
    batch_head =
        static_cast<const Bits*>(problem.mask.data) + problem.mask.offset(batch, head, 0, 0);
    entries = scan.entries + int64_t{blockIdx.x} * scan.plan.columns;
    const bool rows_differ = problem.mask.query_stride != 0 || problem.window.bounded();
    queries = {band * kSide, rows_differ ? lesser((band + 1) * kSide, problem.query_length) : 1};
    sequence = sequence_of(problem, batch);
    seen = problem.key_lengths != nullptr && scan.plan.batches < problem.batch
               ? Interval{0, problem.key_length}
               : sequence.keys_seen_by(queries);
  }
};

struct Axis {
  int64_t stride;
  int size;
};

SDPA_DEVICE Axis distinct_values(int64_t stride, int size) { return {stride, stride ? size : 1}; }

// The union of `kind` over the kTeam neighbouring lanes that share a mask block.
template <int kTeam>
SDPA_DEVICE int team_union(int kind) {
  const unsigned team = (~0u >> (32 - kTeam)) << (threadIdx.x % 32 / kTeam * kTeam);
  return __reduce_or_sync(team, kind);
}

// Reads a mask block in `Load`s, a value or a vector each, and stops once the mask block is
// partial. Positions past an edge are clamped to it, since a value seen twice changes nothing. Only
// a partial mask block is read again, so the loads ask the cache not to keep them.
template <class Bits, class Load, int kTeam>
SDPA_DEVICE int read_mask_block(const Bits* corner, Axis outer, Axis inner,
                                const MaskFormat& format) {
  constexpr int kWidth = sizeof(Load) / sizeof(Bits);
  constexpr int kLoadsPerRow = kSide / kWidth;
  constexpr int kInFlight = kTeam < 32 ? kLoadsPerRow / kTeam : kWidth > 1 ? 8 : 16;
  const int member = threadIdx.x % kTeam;
  const auto load = [&](int row, int index) {
    const int column = lesser(index * kWidth, inner.size - kWidth);
    const Bits* start = corner + lesser(row, outer.size - 1) * outer.stride;
    return __ldcs(reinterpret_cast<const Load*>(start + column * (kWidth > 1 ? 1 : inner.stride)));
  };

  ValueRange<Bits> range;
  int kind = 0;
  if constexpr (kTeam == 32) {  // One row settles a mask block of a dense bias.
    range.add(load(0, member % kLoadsPerRow));
    kind = team_union<kTeam>(range.kind(format));
  }
#pragma unroll 1
  for (int row = 0; row < outer.size && (kind & kPartial) != kPartial;
       row += kInFlight * kTeam / kLoadsPerRow) {
    Load values[kInFlight];
#pragma unroll
    for (int step = 0; step < kInFlight; ++step) {
      const int first = step * kTeam;
      values[step] = load(row + first / kLoadsPerRow + member / kLoadsPerRow,
                          first % kLoadsPerRow + member % kLoadsPerRow);
    }
#pragma unroll
    for (const Load& value : values) range.add(value);
    kind = team_union<kTeam>(range.kind(format));
  }
  return (kind & kPartial) == kPartial ? kPartial : kind;
}

template <class Bits, int kTeam>
SDPA_DEVICE int classify_mask_block(const Scan& scan, const Band<Bits>& band, int column) {
  const ScoreTensor& mask = scan.problem.mask;
  const int first_key = column * kSide;
  const Axis queries = distinct_values(mask.query_stride, band.queries.size());
  const Axis keys =
      distinct_values(mask.key_stride, lesser(scan.problem.key_length - first_key, kSide));
  const bool transposed = queries.stride != 0 && (keys.stride == 0 || queries.stride < keys.stride);
  const Axis outer = transposed ? keys : queries;
  const Axis inner = transposed ? queries : keys;
  const Bits* corner = band.batch_head + mask.offset(0, 0, band.queries.begin, first_key);
  const size_t alignment =
      reinterpret_cast<size_t>(corner) | (outer.stride | inner.size) * sizeof(Bits);
  return inner.stride == 1 && alignment % sizeof(uint4) == 0
             ? read_mask_block<Bits, uint4, kTeam>(corner, outer, inner, scan.format)
             : read_mask_block<Bits, Bits, kTeam>(corner, outer, inner, scan.format);
}

// Positions past an edge repeat the last ones, which the kernels hide anyway.
SDPA_DEVICE BlockBits read_bits(const Problem& problem, const uint8_t* batch_head, int first_query,
                                int first_key) {
  const ScoreTensor& mask = problem.mask;
  const auto row_of = [&](int query) {
    return batch_head + lesser(query, problem.query_length - 1) * mask.query_stride;
  };
  const size_t alignment =
      reinterpret_cast<size_t>(batch_head) | mask.query_stride | problem.key_length;
  if (mask.key_stride == 1 && alignment % sizeof(uint4) == 0) {
    return BlockBits::of_bytes([&](int row, int column) {
      const int key = lesser(first_key + column, problem.key_length - 16);
      return __ldcs(reinterpret_cast<const uint4*>(row_of(first_query + row) + key));
    });
  }
  return BlockBits::of(first_query, first_key, [&](int query, int key) {
    return __ldg(row_of(query) + lesser(key, problem.key_length - 1) * mask.key_stride) != 0;
  });
}

// A bit for each query of the band that sees a full mask block. All threads call it.
template <class Bits>
SDPA_DEVICE uint64_t queries_seeing_full_blocks(const Scan& scan, const Band<Bits>& band) {
  __shared__ unsigned long long found;
  if (threadIdx.x == 0) found = 0;
  __syncthreads();
  uint64_t bits = 0;
  for (int column = threadIdx.x; column < scan.plan.columns; column += blockDim.x) {
    if (band.entries[column] != kFull) continue;
    const Interval seeing = band.sequence.queries_seeing({column * kSide, (column + 1) * kSide});
    const Interval rows{greater(seeing.begin - band.queries.begin, 0),
                        lesser(seeing.end - band.queries.begin, kSide)};
    if (!rows.empty()) bits |= ~uint64_t{0} >> (kSide - rows.size()) << rows.begin;
  }
  bits = __reduce_or_sync(~0u, static_cast<uint32_t>(bits)) |
         uint64_t{__reduce_or_sync(~0u, static_cast<uint32_t>(bits >> 32))} << 32;
  if (threadIdx.x % 32 == 0 && bits != 0) atomicOr(&found, bits);
  __syncthreads();
  return found;
}

// Whether a query sees keys, but none in a partial mask block that outweighs a near-inf one. A warp
// calls it.
template <class Bits>
SDPA_DEVICE bool sees_only_low_values(const Scan& scan, const Band<Bits>& band, int query,
                                      const Threshold& threshold) {
  const Interval keys = band.sequence.keys_seen_by({query, query + 1});
  const Interval columns = tiles_covering(keys, kSide);
  // From the last, since masks seldom hide a query's own key.
  for (int last = columns.end - 1; last >= columns.begin; last -= 32) {
    const int own = last - tile::lane();
    uint32_t partial = __ballot_sync(~0u, own >= columns.begin && band.entries[own] == kPartial);
    for (; partial != 0; partial &= partial - 1) {
      bool found = false;
#pragma unroll
      for (int step = 0; step < kSide; step += 32) {
        const int key = (last + 1 - __ffs(partial)) * kSide + step + tile::lane();
        const int64_t at =
            scan.problem.mask.offset(0, 0, query, clamp(key, keys.begin, keys.end - 1));
        found |= __ldg(band.batch_head + at) < threshold.too_low_to_outweigh;
      }
      if (__any_sync(~0u, found)) return false;
    }
  }
  return !keys.empty();
}

// Turns a band's near-inf mask blocks into empty ones if none of its queries needs them, else into
// partial. All threads call it, and between them they have seen every mask block.
template <class Bits>
SDPA_DEVICE void settle_near_inf_blocks(const Scan& scan, const Band<Bits>& band, int kinds_seen) {
  if (threadIdx.x == 0) scan.relied_on[blockIdx.x] = 0;
  if (!__syncthreads_or(kinds_seen & kNearInf)) return;
  const bool shallow = __syncthreads_or(kinds_seen & kShallow);
  const Threshold& threshold = shallow ? scan.format.shallow : scan.format.deep;
  // Entries that share the band but not their lengths would each need an answer.
  bool needed = scan.problem.key_lengths != nullptr && scan.plan.batches < scan.problem.batch;
  const uint64_t settled = queries_seeing_full_blocks(scan, band);
  for (int row = threadIdx.x / 32; row < band.queries.size() && !needed; row += blockDim.x / 32) {
    if ((settled >> row & 1) != 0) continue;
    needed = sees_only_low_values(scan, band, band.queries.begin + row, threshold);
  }
  const Coverage coverage = __syncthreads_or(needed) ? kPartial : kEmpty;
  if (threadIdx.x == 0 && coverage == kEmpty)
    scan.relied_on[blockIdx.x] = shallow ? kShallow : kNearInf;
  for (int column = threadIdx.x; column < scan.plan.columns; column += blockDim.x) {
    if (band.entries[column] & kNearInf) band.entries[column] = coverage;
  }
}

// Grid: (bands of all (batch, head) pairs, blocks of a band).
template <class Bits, int kTeam>
__global__ void __launch_bounds__(kMostThreads, 1)
    scan_mask_kernel(const __grid_constant__ Scan scan) {
  ptx::allow_next_kernel();
  const Band<Bits> band(scan);
  const Interval visible = tiles_covering(band.seen, kSide);
  const int begin = blockIdx.y * scan.plan.columns_per_block;
  const int end = lesser(begin + scan.plan.columns_per_block, scan.plan.columns);
  int kinds_seen = 0;
  for (int column = begin + threadIdx.x / kTeam; column < end; column += blockDim.x / kTeam) {
    const bool is_visible = column >= visible.begin && column < visible.end;
    const int kind = is_visible ? classify_mask_block<Bits, kTeam>(scan, band, column) : 0;
    if (threadIdx.x % kTeam == 0) band.entries[column] = kind;
    kinds_seen |= kind;
  }
  if constexpr (sizeof(Bits) > 1) {
    if (gridDim.y == 1) settle_near_inf_blocks(scan, band, kinds_seen);
  } else if (scan.bits.words[0] != nullptr) {
    pack_partial_blocks(scan.bits, scan.entries, {begin, end}, [&](int query, int key) {
      return read_bits(scan.problem, band.batch_head, query, key);
    });
  }
}

// The second step alone, for bands that several blocks scanned.
template <class Bits>
__global__ void __launch_bounds__(kMostThreads, 1)
    settle_mask_kernel(const __grid_constant__ Scan scan) {
  ptx::allow_next_kernel();
  const Band<Bits> band(scan);
  ptx::wait_for_previous_kernel();
  int kinds_seen = 0;
  for (int column = threadIdx.x; column < scan.plan.columns; column += blockDim.x) {
    kinds_seen |= band.entries[column];
  }
  settle_near_inf_blocks(scan, band, kinds_seen);
}

}  // namespace sdpa_ext::scan
