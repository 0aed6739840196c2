// The buffer through which a warpgroup hands gradients to the store warp, which sends them on by
// TMA. The consumers then never wait for global memory, nor for the fence that TMA needs.
#pragma once

#include "device/sm90/pipeline/ring.cuh"
#include "device/sm90/pipeline/shared_tile.cuh"

namespace sdpa_ext::flash {

// What a staging buffer holds. All warpgroups send the same series.
struct alignas(8) StagedItem {
  enum Kind : uint8_t { GradQuery, KeyRows, ValueRows, Nothing, End };

  Kind kind;
  uint8_t first_atom;  // Of rows.
  uint16_t retires;    // Whether it is the last of its work.
  uint32_t item;       // The step for dQ, and otherwise the work.
};

// Holds either kChunks chunks of dQ for its accumulator, or as many swizzle atoms of 64 rows as fit
// their room.
template <class Element, int kChunks, int kQueries>
struct StagingBuffer {
  static constexpr int kChunkBytes = 16 * kQueries * sizeof(float);
  static constexpr int kAtoms = greater(kChunks * kChunkBytes / (64 * kAtomRowBytes), 1);

  union {
    float4 accumulator[kChunks][kQueries / 8][32];
    SharedTile<Element, 64, 64 * kAtoms> rows;
  };

  SDPA_DEVICE void put_grad_query(int chunk, const tile::Fragment<kQueries>& fragment) {
#pragma unroll
    for (int group = 0; group < kQueries / 8; ++group) {
      const float* values = fragment.values + 4 * group;
      accumulator[chunk][group][tile::lane()] = {values[0], values[1], values[2], values[3]};
    }
  }

  // As much of a warp's fragment as fits, from `first_atom` on.
  template <int kColumns>
  SDPA_DEVICE void put_rows(int first_row, const tile::Fragment<kColumns>& fragment, int first_atom,
                            float gain) {
    // Otherwise every address here is worked out before the main loop, and spilled.
    const uint32_t lane = ptx::pinned(threadIdx.x) % 32;
#pragma unroll
    for (int column = 0; column < 64 * kAtoms; column += 16) {
      if (64 * first_atom + column >= kColumns) break;
      const float* values = fragment.values + (64 * first_atom + column) / 2;
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pairs[i] = ptx::pack<Element>(values[2 * i] * gain, values[2 * i + 1] * gain);
      }
      ptx::store_matrices(
          rows.address() + rows.offset(first_row + lane % 16, column + lane / 16 * 8), pairs);
    }
  }
};

}  // namespace sdpa_ext::flash
