// A kernel's policy for which tiles it visits, among those that a sequence's band crosses.
//
// `coverage` is asked about a tile of kQueries by kKeys that starts at multiples of those sizes,
// and holds a score.
#pragma once

#include "device/kv/block_map.h"

namespace sdpa_ext::kv {

// All of them.
struct BandBlocks {
  static constexpr bool kSparse = false;

  template <int kQueries, int kKeys>
  SDPA_HOST_DEVICE static Coverage coverage(const BlockMap&, const Sequence&, int, int, int, int) {
    return kFull;
  }
};

// Those that a map, whose blocks have these sides, does not call empty. A map with no entries
// leaves them all.
template <int kBlockQueries, int kBlockKeys>
struct MappedBlocks {
  static constexpr bool kSparse = true;

  template <int kQueries, int kKeys>
  SDPA_HOST_DEVICE static Coverage coverage(const BlockMap& map, const Sequence& sequence,
                                            int batch, int head, int first_query, int first_key) {
    if (map.entries == nullptr) return map.everywhere;
    const Interval rows = blocks_under<kQueries, kBlockQueries>(first_query, sequence.query_length);
    const Interval columns = blocks_under<kKeys, kBlockKeys>(first_key, sequence.key_length);
    // A fixed count keeps the producers' code short, and all the loads in flight together.
    constexpr int kColumns = most_blocks_under(kKeys, kBlockKeys);
    constexpr int kCount = most_blocks_under(kQueries, kBlockQueries) * kColumns;
    int found = 0;
#ifdef __CUDA_ARCH__
#pragma unroll(kCount <= 9 ? kCount : 1)
#endif
    for (int i = 0; i < kCount; ++i) {
      found |= map.at(batch, head, lesser(rows.begin + i / kColumns, rows.end - 1),
                      lesser(columns.begin + i % kColumns, columns.end - 1));
    }
    return found == 0 ? kEmpty : static_cast<Coverage>(found);
  }

 private:
  template <int kTile, int kBlock>
  SDPA_HOST_DEVICE static Interval blocks_under(uint32_t first, uint32_t length) {
    const uint32_t last = kBlock % kTile == 0 ? first : lesser(first + kTile, length) - 1;
    return {static_cast<int>(first / kBlock), static_cast<int>(last / kBlock) + 1};
  }
};

using ScannedBlocks = MappedBlocks<BlockMap::kScannedSide, BlockMap::kScannedSide>;

}  // namespace sdpa_ext::kv
