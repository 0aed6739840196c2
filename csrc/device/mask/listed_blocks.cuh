// Turns a BlockMask's lists into a BlockMap, which a kernel can walk by rows or by columns.
#pragma once

#include "device/kv/block_lists.h"
#include "device/mask/bits.h"

namespace sdpa_ext::listed {

constexpr int kThreads = 128;

struct Arguments {
  BlockLists lists;
  Coverage of_partial;  // What a partial block is: full, if there is no mask_mod to run.
  int heads;            // Of the map.
  int rows_per_block;   // Of the map, in one of the BlockMask's blocks.
  int columns_per_block;
  MaskBits bits;  // It has the map's size, even if it has no words.
  uint8_t* entries;
};

struct MapRow {
  int batch;
  int head;
  int listed_row;
  uint8_t* entries;
};

SDPA_DEVICE void mark(const Arguments& arguments, const BlockList& list, const MapRow& row,
                      Coverage coverage) {
  if (list.counts == nullptr) return;
  const auto offset = [&](const BlockList::Strides& strides) {
    return row.batch * strides.batch + row.head * strides.head + row.listed_row * strides.row;
  };
  const int count = lesser(list.counts[offset(list.count_strides)], list.width);
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    const int listed = list.indices[offset(list.index_strides) + i];
    if (listed < 0 || listed >= arguments.lists.columns) continue;
    const int end = lesser((listed + 1) * arguments.columns_per_block, arguments.bits.columns);
    for (int column = listed * arguments.columns_per_block; column < end; ++column) {
      row.entries[column] = coverage;
    }
  }
}

// A block writes one row of the map.
SDPA_DEVICE MapRow write_map_row(const Arguments& arguments) {
  const BlockLists& lists = arguments.lists;
  const int rows = arguments.bits.rows, columns = arguments.bits.columns;
  const int index = blockIdx.x;
  const MapRow row{index / rows / arguments.heads, index / rows % arguments.heads,
                   index % rows / arguments.rows_per_block,
                   arguments.entries + int64_t{index} * columns};
  const Coverage unlisted = lists.partial.counts != nullptr ? kEmpty : arguments.of_partial;
  for (int column = threadIdx.x; column < columns; column += blockDim.x) {
    row.entries[column] = unlisted;
  }
  mark(arguments, lists.partial, row, arguments.of_partial);
  mark(arguments, lists.full, row, kFull);
  return row;
}

}  // namespace sdpa_ext::listed
