// Summarises a dense mask by cell, in two steps. The first sorts each cell by its own values. The
// second, only in a band that has faint cells, asks whether every query sees something higher.

#include "cuda/kernels.h"
#include "cuda/mask/scan_plan.h"
#include "cuda/mask/score_bound.h"
#include "cuda/mask/values.cuh"
#include "cuda/runtime.cuh"

namespace sdpa_ext::cuda {
namespace {

constexpr int kCell = MaskSummary::kCell;
constexpr int kMostThreads = 1024;
constexpr int kFaintCell = kHidden | kFaint;

struct Scan {
  Problem problem;
  ScanPlan plan;
  MaskFormat format;
  uint8_t* cells;
  uint8_t* hides_faint;  // For each band, whether faint cells became hidden.
};

// The row of cells that a block works on.
template <class Bits>
struct Band {
  const Bits* plane;
  uint8_t* cells;
  Interval queries;
  Sequence sequence;
  Interval seen;  // Holds every key that one of the queries sees.

  SDPA_DEVICE explicit Band(const Scan& scan) {
    const Problem& problem = scan.problem;
    const int band = blockIdx.x % scan.plan.bands;
    const int head = blockIdx.x / scan.plan.bands % scan.plan.heads;
    const int batch = blockIdx.x / scan.plan.bands / scan.plan.heads;
    plane = static_cast<const Bits*>(problem.mask.data) + problem.mask.offset(batch, head, 0, 0);
    cells = scan.cells + int64_t{blockIdx.x} * scan.plan.columns;
    const bool rows_differ = problem.mask.query_stride != 0 || problem.window.bounded();
    queries = {band * kCell, rows_differ ? lesser((band + 1) * kCell, problem.query_length) : 1};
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

// The union of `kind` over the kTeam neighbouring lanes that share a cell.
template <int kTeam>
SDPA_DEVICE int team_union(int kind) {
  const unsigned team = (~0u >> (32 - kTeam)) << (threadIdx.x % 32 / kTeam * kTeam);
  return __reduce_or_sync(team, kind);
}

// Reads a cell in `Load`s, a value or a vector each, and stops once the cell is mixed. Positions
// past an edge are clamped to it, since a value seen twice changes nothing. Only a mixed cell is
// read again, so the loads ask the cache not to keep them.
template <class Bits, class Load, int kTeam>
SDPA_DEVICE int read_cell(const Bits* corner, Axis outer, Axis inner, const MaskFormat& format) {
  constexpr int kWidth = sizeof(Load) / sizeof(Bits);
  constexpr int kLoadsPerRow = kCell / kWidth;
  constexpr int kInFlight = kTeam < 32 ? kLoadsPerRow / kTeam : kWidth > 1 ? 8 : 16;
  const int member = threadIdx.x % kTeam;
  const auto load = [&](int row, int index) {
    const int column = lesser(index * kWidth, inner.size - kWidth);
    const Bits* start = corner + lesser(row, outer.size - 1) * outer.stride;
    return __ldcs(reinterpret_cast<const Load*>(start + column * (kWidth > 1 ? 1 : inner.stride)));
  };

  ValueRange<Bits> range;
  int kind = 0;
  if constexpr (kTeam == 32) {  // One row settles a cell of a dense bias.
    range.add(load(0, member % kLoadsPerRow));
    kind = team_union<kTeam>(range.kind(format));
  }
#pragma unroll 1
  for (int row = 0; row < outer.size && (kind & kMixed) != kMixed;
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
  return (kind & kMixed) == kMixed ? kMixed : kind;
}

template <class Bits, int kTeam>
SDPA_DEVICE int classify_cell(const Scan& scan, const Band<Bits>& band, int column) {
  const ScoreTensor& mask = scan.problem.mask;
  const int first_key = column * kCell;
  const Axis queries = distinct_values(mask.query_stride, band.queries.size());
  const Axis keys =
      distinct_values(mask.key_stride, lesser(scan.problem.key_length - first_key, kCell));
  const bool transposed = queries.stride != 0 && (keys.stride == 0 || queries.stride < keys.stride);
  const Axis outer = transposed ? keys : queries;
  const Axis inner = transposed ? queries : keys;
  const Bits* corner = band.plane + mask.offset(0, 0, band.queries.begin, first_key);
  const size_t alignment =
      reinterpret_cast<size_t>(corner) | (outer.stride | inner.size) * sizeof(Bits);
  return inner.stride == 1 && alignment % sizeof(uint4) == 0
             ? read_cell<Bits, uint4, kTeam>(corner, outer, inner, scan.format)
             : read_cell<Bits, Bits, kTeam>(corner, outer, inner, scan.format);
}

// A bit for each query of the band that sees a clear cell. All threads call it.
template <class Bits>
SDPA_DEVICE uint64_t queries_seeing_clear_cells(const Scan& scan, const Band<Bits>& band) {
  __shared__ unsigned long long found;
  if (threadIdx.x == 0) found = 0;
  __syncthreads();
  uint64_t bits = 0;
  for (int column = threadIdx.x; column < scan.plan.columns; column += blockDim.x) {
    if (band.cells[column] != kClear) continue;
    const Interval seeing = band.sequence.queries_seeing({column * kCell, (column + 1) * kCell});
    const Interval rows{greater(seeing.begin - band.queries.begin, 0),
                        lesser(seeing.end - band.queries.begin, kCell)};
    if (!rows.empty()) bits |= ~uint64_t{0} >> (kCell - rows.size()) << rows.begin;
  }
  bits = __reduce_or_sync(~0u, static_cast<uint32_t>(bits)) |
         uint64_t{__reduce_or_sync(~0u, static_cast<uint32_t>(bits >> 32))} << 32;
  if (threadIdx.x % 32 == 0 && bits != 0) atomicOr(&found, bits);
  __syncthreads();
  return found;
}

// Whether a query sees keys, but none in a mixed cell that outweighs a faint one. A warp calls it.
template <class Bits>
SDPA_DEVICE bool sees_only_low_values(const Scan& scan, const Band<Bits>& band, int query) {
  constexpr int kInFlight = 16;
  const Interval keys = band.sequence.keys_seen_by({query, query + 1});
  for (int first = keys.begin; first < keys.end; first += kInFlight * 32) {
    uint32_t values[kInFlight];
#pragma unroll
    for (int step = 0; step < kInFlight; ++step) {
      const int key = lesser<int>(first + step * 32 + threadIdx.x % 32, keys.end - 1);
      values[step] = band.cells[key / kCell] == kMixed
                         ? __ldg(band.plane + scan.problem.mask.offset(0, 0, query, key))
                         : scan.format.minus_infinity;
    }
    bool found = false;
#pragma unroll
    for (const uint32_t value : values) found |= scan.format.outweighs_faint(value);
    if (__any_sync(~0u, found)) return false;
  }
  return !keys.empty();
}

// Turns a band's faint cells into hidden ones if none of its queries needs them, else into mixed.
// All threads call it, and between them they have seen every cell.
template <class Bits>
SDPA_DEVICE void settle_faint_cells(const Scan& scan, const Band<Bits>& band, bool saw_faint) {
  if (threadIdx.x == 0) scan.hides_faint[blockIdx.x] = false;
  if (!__syncthreads_or(saw_faint)) return;
  // Entries that share the band but not their lengths would each need an answer.
  bool needed = scan.problem.key_lengths != nullptr && scan.plan.batches < scan.problem.batch;
  const uint64_t settled = queries_seeing_clear_cells(scan, band);
  for (int row = threadIdx.x / 32; row < band.queries.size() && !needed; row += blockDim.x / 32) {
    if ((settled >> row & 1) != 0) continue;
    needed = sees_only_low_values(scan, band, band.queries.begin + row);
  }
  const Coverage coverage = __syncthreads_or(needed) ? kMixed : kHidden;
  if (threadIdx.x == 0) scan.hides_faint[blockIdx.x] = coverage == kHidden;
  for (int column = threadIdx.x; column < scan.plan.columns; column += blockDim.x) {
    if (band.cells[column] == kFaintCell) band.cells[column] = coverage;
  }
}

// Grid: (bands of all planes, blocks of a band).
template <class Bits, int kTeam>
__global__ void __launch_bounds__(kMostThreads, 1)
    scan_mask_kernel(const __grid_constant__ Scan scan) {
  const Band<Bits> band(scan);
  const Interval visible = tiles_covering(band.seen, kCell);
  const int begin = blockIdx.y * scan.plan.columns_per_block;
  const int end = lesser(begin + scan.plan.columns_per_block, scan.plan.columns);
  bool saw_faint = false;
  for (int column = begin + threadIdx.x / kTeam; column < end; column += blockDim.x / kTeam) {
    const bool is_visible = column >= visible.begin && column < visible.end;
    const int kind = is_visible ? classify_cell<Bits, kTeam>(scan, band, column) : 0;
    if (threadIdx.x % kTeam == 0) band.cells[column] = kind;
    saw_faint |= kind == kFaintCell;
  }
  if constexpr (sizeof(Bits) > 1) {
    if (gridDim.y == 1) settle_faint_cells(scan, band, saw_faint);
  }
}

// The second step alone, for bands that several blocks scanned.
template <class Bits>
__global__ void __launch_bounds__(kMostThreads, 1)
    settle_mask_kernel(const __grid_constant__ Scan scan) {
  const Band<Bits> band(scan);
  bool saw_faint = false;
  for (int column = threadIdx.x; column < scan.plan.columns; column += blockDim.x) {
    saw_faint |= band.cells[column] == kFaintCell;
  }
  settle_faint_cells(scan, band, saw_faint);
}

template <class Bits, int kTeam>
void launch_scan(const Scan& scan, Context& context) {
  const dim3 blocks(scan.plan.band_count(), scan.plan.blocks_per_band());
  const int teams = clamp(scan.plan.columns_per_block, 128 / kTeam, kMostThreads / kTeam);
  const int threads = round_up(teams * kTeam, 32);
  launch<scan_mask_kernel<Bits, kTeam>>({blocks, threads}, context, scan);
  if constexpr (sizeof(Bits) > 1) {
    if (blocks.y > 1 && scan.format.has_faint_values()) {
      launch<settle_mask_kernel<Bits>>({blocks.x, kMostThreads}, context, scan);
    }
  }
}

// A warp reads a cell, unless the cell is one row: then a vector for each lane of a team covers it.
template <class Bits>
void launch_scan(const Scan& scan, Context& context) {
  if (scan.problem.mask.query_stride == 0) {
    launch_scan<Bits, kCell * sizeof(Bits) / sizeof(uint4)>(scan, context);
  } else {
    launch_scan<Bits, 32>(scan, context);
  }
}

}  // namespace

MaskSummary summarize_mask(const Problem& problem, Context& context) {
  if (!scan_can_pay(problem)) return {};
  const ScanPlan plan = plan_scan(problem, context.hardware);
  const bool bounds_scores = score_bound_can_pay(problem);
  uint8_t* cells = context.allocate<uint8_t>(plan.cell_count() + plan.band_count());
  const Scan scan{problem, plan, mask_format(problem.mask.dtype, bounds_scores), cells,
                  cells + plan.cell_count()};
  switch (size_of(problem.mask.dtype)) {
    case 1:
      launch_scan<uint8_t>(scan, context);
      break;
    case 2:
      launch_scan<uint16_t>(scan, context);
      break;
    default:
      launch_scan<uint32_t>(scan, context);
  }
  if (bounds_scores) enforce_score_bound(problem, plan, cells, scan.hides_faint, context);
  return plan.summary(cells);
}

}  // namespace sdpa_ext::cuda
