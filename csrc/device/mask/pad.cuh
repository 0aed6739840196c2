// Copies a small mask in the query's dtype into aligned rows, which TMA can read.
#pragma once

#include "device/mask/pad.h"
#include "device/ptx/ordering.cuh"
#include "device/tile/fragment.cuh"

namespace sdpa_ext::flash {

constexpr int kPadThreads = 256;

// Kernels read the mask only in partial tiles. This says whether one of those, of up to 256 by 256,
// could overlap a part. All threads of the block call it.
SDPA_DEVICE bool may_be_read(const BlockMap& map, const PaddedShape& shape, int batch, int head,
                             int band, int first_key) {
  if (map.entries == nullptr || shape.queries == 1) return true;
  constexpr int kSide = BlockMap::kScannedSide;
  constexpr int kReach = 256 / kSide;
  constexpr int kColumns = 2 * kReach + kPadKeys / kSide;
  const int row = band - kReach + threadIdx.x / kColumns;
  const int column = first_key / kSide - kReach + threadIdx.x % kColumns;
  const bool near = row >= 0 && row <= band + kReach && row < shape.bands() && column >= 0 &&
                    column < shape.keys / kSide;
  const int coverage = near ? map.at(batch, head, row, column) : 0;
  return __syncthreads_or(coverage & kEmpty) && __syncthreads_or(coverage & kFull);
}

template <class Element>
__global__ void __launch_bounds__(kPadThreads)
    pad_mask_kernel(const ScoreTensor mask, const BlockMap map, const PaddedShape shape, int keys,
                    Element* padded) {
  ptx::allow_next_kernel();
  const int first_key = blockIdx.x % shape.parts_per_band() * kPadKeys;
  const int band = blockIdx.x / shape.parts_per_band() % shape.bands();
  const int batch_head = blockIdx.x / shape.parts_per_band() / shape.bands();
  const int batch = batch_head / shape.heads, head = batch_head % shape.heads;
  ptx::wait_for_previous_kernel();
  if (!may_be_read(map, shape, batch, head, band, first_key)) return;

  struct alignas(16) Group {
    Element values[8];
  };
  constexpr int kThreadsPerRow = kPadKeys / 8;
  constexpr int kRowsAtOnce = kPadThreads / kThreadsPerRow;
  const int key = first_key + threadIdx.x % kThreadsPerRow * 8;
  const int first_query = band * kPadQueries + threadIdx.x / kThreadsPerRow;
  if (key >= shape.keys || first_query >= shape.queries) return;
  Group groups[kPadQueries / kRowsAtOnce];
  const auto* entries = static_cast<const Element*>(mask.data);
#pragma unroll
  for (int turn = 0; turn < kPadQueries / kRowsAtOnce; ++turn) {
    const int query = lesser(first_query + turn * kRowsAtOnce, shape.queries - 1);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Element entry = entries[mask.offset(batch, head, query, lesser(key + i, keys - 1))];
      groups[turn].values[i] = key + i < keys ? entry : Element(0.f);
    }
  }
#pragma unroll
  for (int turn = 0; turn < kPadQueries / kRowsAtOnce; ++turn) {
    const int query = first_query + turn * kRowsAtOnce;
    const int64_t row = int64_t{batch_head} * shape.queries + query;
    if (query < shape.queries)
      *reinterpret_cast<Group*>(padded + row * shape.keys + key) = groups[turn];
  }
}

}  // namespace sdpa_ext::flash
