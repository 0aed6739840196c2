// The scan may presume that the scores are too small to make up for a near-inf value. This checks
// that against the norms of the queries and keys, and where it fails turns every empty mask block
// into a partial one.
#pragma once

#include "device/mask/arguments.h"
#include "device/ptx/math.cuh"
#include "device/ptx/ordering.cuh"

namespace sdpa_ext::scan {

constexpr int kThreads = 256;
constexpr int kBlocksPerMultiprocessor = 4;
constexpr int kLanesPerRow = 8;
// A block checks the rows of one mask block in so many heads at a time.
constexpr int kHeadsAtOnce = kThreads / kLanesPerRow / 8;
constexpr int kRowsInFlight = BlockMap::kScannedSide / 8;

template <class Element>
SDPA_DEVICE float sum_of_squares(uint4 vector) {
  float sum = 0.f;
  const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
  for (const uint32_t word : words) {
    if constexpr (sizeof(Element) == 4) {
      sum += __uint_as_float(word) * __uint_as_float(word);
    } else {
      const float2 pair = ptx::unpack<Element>(word);
      sum += pair.x * pair.x + pair.y * pair.y;
    }
  }
  return sum;
}

// How many of the first rows under a mask block need the bound. Queries do only if their band
// relied on it. Where all see the same keys, one ordinary key is enough to outweigh the skipped
// ones: the first of a run of full mask blocks serves for the run, and for a partial one after it.
SDPA_DEVICE int rows_to_check(const Scan& scan, bool of_keys, int batch, int side) {
  constexpr int kAll = BlockMap::kScannedSide;
  const ScanPlan& plan = scan.plan;
  const bool rows_differ = scan.problem.mask.query_stride != 0 || scan.problem.window.bounded();
  if (plan.heads > 1 || (of_keys && rows_differ)) return kAll;
  const int64_t band =
      int64_t{plan.batches > 1 ? batch : 0} * plan.bands + (rows_differ ? side : 0);
  if (!of_keys) return scan.relied_on[band] != 0 ? kAll : 0;
  const uint8_t* entry = scan.entries + band * plan.columns + side;
  const uint8_t own = entry[0], before = side > 0 ? entry[-1] : kEmpty;
  if (scan.relied_on[band] == 0 || (own != kEmpty && before == kFull)) return 0;
  return own == kFull ? 1 : kAll;
}

// Whether a row in this thread's share of the queries or keys breaks the bound, or holds a NaN. Two
// scores differ by at most 2 * |scale| * n^2, where n is the largest norm of a query or key.
// `part` is the first that the block takes; it is left counting from the end of this tensor.
template <class Element>
SDPA_DEVICE bool has_large_row(const Scan& scan, bool of_keys, float widest_spread,
                               uint32_t& part) {
  constexpr int kWidth = sizeof(uint4) / sizeof(Element);
  const Problem& problem = scan.problem;
  const RowTensor& tensor = of_keys ? problem.key : problem.query;
  const int heads = of_keys ? problem.kv_heads : problem.heads;
  const int length = of_keys ? problem.key_length : problem.query_length;
  const uint32_t groups = ceil_div(heads, kHeadsAtOnce);
  const uint32_t sides = ceil_div(length, BlockMap::kScannedSide);
  const uint32_t parts = problem.batch * sides * groups;
  const int team = threadIdx.x / kLanesPerRow;
  bool found = false;
  for (; part < parts; part += gridDim.x) {
    const int batch = part / groups / sides, side = part / groups % sides;
    const int rows = rows_to_check(scan, of_keys, batch, side);
    if (rows == 0) continue;
    const int head = part % groups * kHeadsAtOnce + team % kHeadsAtOnce;
    const int first_row = side * BlockMap::kScannedSide + team / kHeadsAtOnce;
    const int end = lesser(length, side * BlockMap::kScannedSide + rows);
    const int rows_left = head < heads ? end - first_row : 0;
    const Element* first = tensor.row<Element>(batch, head, first_row);
    float squares[kRowsInFlight] = {};
#pragma unroll 1
    for (int column = threadIdx.x % kLanesPerRow * kWidth; column < problem.head_dim;
         column += kLanesPerRow * kWidth) {
      uint4 vectors[kRowsInFlight];
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        const auto* source =
            reinterpret_cast<const uint4*>(first + 8 * i * tensor.row_stride + column);
        vectors[i] = 8 * i < rows_left ? __ldcs(source) : uint4{};
      }
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) squares[i] += sum_of_squares<Element>(vectors[i]);
    }
#pragma unroll
    for (float square : squares) {
      for (int distance = 1; distance < kLanesPerRow; distance *= 2) {
        square += __shfl_xor_sync(~0u, square, distance);
      }
      found |= !(2.f * fabsf(problem.scale) * square <= widest_spread);
    }
  }
  part -= parts;
  return found;
}

// Any block that finds a large row rewrites the whole map, so blocks need not meet.
template <class Element>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    score_bound_kernel(const __grid_constant__ Scan scan) {
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  int relied_on = 0;
  for (int64_t band = threadIdx.x; band < scan.plan.band_count(); band += kThreads) {
    relied_on |= scan.relied_on[band];
  }
  const float spread = __syncthreads_or(relied_on & kShallow) ? scan.format.shallow.widest_spread
                       : __syncthreads_or(relied_on)          ? scan.format.deep.widest_spread
                                                              : 0.f;
  if (spread == 0.f) return;
  uint32_t part = blockIdx.x;
  const bool large_key = has_large_row<Element>(scan, true, spread, part);
  const bool large_query = has_large_row<Element>(scan, false, spread, part);
  if (!__syncthreads_or(large_key || large_query)) return;
  for (int64_t mask_block = threadIdx.x; mask_block < scan.plan.entry_count();
       mask_block += kThreads) {
    if (scan.entries[mask_block] == kEmpty) scan.entries[mask_block] = kPartial;
  }
}

}  // namespace sdpa_ext::scan
