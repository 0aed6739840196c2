// Writes and reads MaskBits.
#pragma once

#include "device/mask/bits.h"
#include "device/ptx/hints.cuh"
#include "device/ptx/load.cuh"
#include "device/tile/fragment.cuh"

namespace sdpa_ext {

// A lane's words of one block.
struct BlockBits {
  uint32_t strips[MaskBits::kStrips];

  // From sees(query, key), which may be asked about positions past the ends.
  template <class Sees>
  SDPA_DEVICE static BlockBits of(int first_query, int first_key, Sees sees) {
    BlockBits block{};
    // Rolled, because this code runs about once, and would be fetched from memory all the way.
#pragma unroll 1
    for (int slot = 0; slot < 16; slot += 4) {
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const int strip = i / 8, half = i / 4 % 2;
        const tile::Placement<false> place{first_query + 16 * strip, first_key + 4 * slot};
        block.strips[strip] |= uint32_t{sees(place.row(half), place.column(i % 4))}
                               << (16 * half + i % 4 + slot);
      }
    }
    return block;
  }

  // From bools. sixteen(row, column) gives those from a column on, which a lane then shares with
  // the other three of its quad.
  template <class Load>
  SDPA_DEVICE static BlockBits of_bytes(Load sixteen) {
    const int member = tile::lane() % 4;
    // Byte t has the four bits that are for member t.
    const auto dealt = [&](int row) {
      const uint4 bytes = sixteen(row + tile::first_row_of_lane(), 16 * member);
      const uint32_t low = __vsetne4(bytes.x, 0) | __vsetne4(bytes.z, 0) << 2;
      const uint32_t high = __vsetne4(bytes.y, 0) | __vsetne4(bytes.w, 0) << 2;
      return __byte_perm(low | low >> 7, high | high >> 7, 0x6420) & 0x0F0F0F0F;
    };
    BlockBits block{};
#pragma unroll
    for (int strip = 0; strip < MaskBits::kStrips; ++strip) {
      const uint32_t own = dealt(16 * strip) | dealt(16 * strip + 8) << 4;
#pragma unroll
      for (int source = 0; source < 4; ++source) {
        const uint32_t byte = __shfl_sync(tile::kWholeWarp, own, source, 4) >> 8 * member & 0xFF;
        block.strips[strip] |= ((byte | byte << 12) & 0x000F000F) << 4 * source;
      }
    }
    return block;
  }

  // A transposed lane's two columns of each eight are the rows of two other quads.
  SDPA_DEVICE BlockBits transposed() const {
    const int row = tile::first_row_of_lane();
    BlockBits block{};
#pragma unroll
    for (int i = 0; i < 2 * MaskBits::kStrips; ++i) {
      const int from = i / 2, odd = i % 2;
      const int source = 4 * (tile::first_column_of_lane() + odd) + row / 2;
      const uint32_t word = __shfl_sync(tile::kWholeWarp, strips[from], source) >> row % 2;
#pragma unroll
      for (int to = 0; to < MaskBits::kStrips; ++to) {
        // Two by two groups of eight, whose halves and columns change places.
        const uint32_t four = word >> 4 * to;
        const uint32_t turned = (four & 0x40001) | (four & 4) << 14 | (four >> 14 & 4);
        block.strips[to] |= turned << (4 * from + odd);
      }
    }
    return block;
  }

  SDPA_DEVICE void store(uint32_t* words) const {
#pragma unroll
    for (int strip = 0; strip < MaskBits::kStrips; ++strip) {
      words[32 * strip + tile::lane()] = strips[strip];
    }
  }
};

// Writes the bits of the partial blocks among some columns of the map's row blockIdx.x, whose
// entries this block has just written. All its threads call it, and each warp in turn calls
// bits_at(first query, first key).
template <class Source>
SDPA_DEVICE void pack_partial_blocks(const MaskBits& bits, const uint8_t* map, Interval columns,
                                     Source bits_at) {
  const int64_t row_start = int64_t{blockIdx.x} * bits.columns;
  const int warps = blockDim.x / 32;
  __syncthreads();
  for (int first = columns.begin + threadIdx.x / 32; first < columns.end; first += 32 * warps) {
    const int own = first + tile::lane() * warps;
    uint32_t partial =
        __ballot_sync(tile::kWholeWarp, own < columns.end && map[row_start + own] == kPartial);
    for (; partial != 0; partial &= partial - 1) {
      const int column = first + (__ffs(partial) - 1) * warps;
      const int64_t offset = (row_start + column) * MaskBits::kWords;
      const BlockBits block =
          bits_at(blockIdx.x % bits.rows * MaskBits::kSide, column * MaskBits::kSide);
      block.store(bits.words[0] + offset);
      if (bits.words[1] != nullptr) block.transposed().store(bits.words[1] + offset);
    }
  }
}

// Clears, in a bit for each slot of the lane's two rows, those that the mask hides. The site's
// first column is a multiple of kColumns.
template <int kColumns, class Site, class Slots>
SDPA_DEVICE void clear_masked_slots(const MaskBits& bits, const Site& site, Slots (&seen)[2]) {
  constexpr int kSide = MaskBits::kSide;
  constexpr int kBlocks = most_blocks_under(kColumns, kSide);
  constexpr bool kTransposed = Site::kTransposed;
  using Row = Conditional<(kBlocks <= 2), uint32_t, uint64_t>;
  const uint32_t first_row = site.first_row, first_column = site.first_column;
  // Otherwise the lane's part of the address is kept through the main loop, and spilled.
  const uint32_t within_block = first_row % kSide * 2 + ptx::pinned(threadIdx.x) % 32;
  Row rows[2] = {};
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    const int down = first_row / kSide, along = first_column / kSide + block;
    const int64_t index = site.blocks.index(site.batch, site.head(0),
                                            lesser(kTransposed ? along : down, bits.rows - 1),
                                            lesser(kTransposed ? down : along, bits.columns - 1));
    const int coverage = site.blocks.entries[index];
    const uint32_t* own = bits.words[kTransposed] + index * MaskBits::kWords + within_block;
    const uint32_t word = ptx::load_if(coverage == kPartial, own, coverage == kFull ? ~0u : 0);
    rows[0] |= Row{word & 0xFFFF} << 16 * block;
    rows[1] |= Row{word >> 16} << 16 * block;
  }
  const int skipped = kColumns % kSide == 0 ? 0 : first_column % kSide / 4;
  seen[0] &= rows[0] >> skipped;
  seen[1] &= rows[1] >> skipped;
}

}  // namespace sdpa_ext
