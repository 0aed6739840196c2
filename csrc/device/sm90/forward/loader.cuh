// A tile of paged keys takes a TMA instruction for each page and swizzle atom, and a warp needs
// some 60 cycles for each: more than a step lasts. So the producer only asks for tiles, and the
// three spare warps take turns at loading them.
#pragma once

#include "device/sm90/forward/layout.cuh"

namespace sdpa_ext::flash {

template <class Config>
class TileLoader {
  using Variant = typename Config::Variant;

 public:
  SDPA_DEVICE TileLoader(const PackedArguments& arguments, ForwardShared<Config>& shared, int index)
      : arguments_(arguments), shared_(shared), tiles_to_pass_(index) {}

  // All the loaders release every request, which keeps them within two steps of each other. So none
  // waits for a stage while another has yet to fill it for the time before.
  SDPA_DEVICE void run() {
    for (uint32_t step = 0;; ++step) {
      shared_.request_ring.wait_until_full(step);
      const TileRequest& request = shared_.request[step];
      if (request.rows.batch < 0) return;
      if (has_turn()) {
        load(shared_.key_ring, step, shared_.key[step], arguments_.key, request.rows,
             [&] { shared_.step[step] = request.step; });
      }
      if constexpr (!Variant::kValueInKey) {
        if (has_turn()) {
          load(shared_.value_ring, step, shared_.value[step], arguments_.value, request.rows,
               [] {});
        }
      }
      shared_.request_ring.release(step);
    }
  }

 private:
  SDPA_DEVICE bool has_turn() {
    if (tiles_to_pass_-- > 0) return false;
    tiles_to_pass_ = Config::kLoaders - 1;
    return true;
  }

  // A lane looks up and loads each box. The stage's phase cannot end before the arrival.
  template <class Tile, class Publish>
  SDPA_DEVICE void load(Ring<Config::kStages>& ring, uint32_t step, Tile& tile,
                        const TensorMap& map, RowRange rows, Publish publish) {
    const int height = arguments_.box_keys;
#pragma unroll 1
    for (int first = 0; first < Config::kKeys; first += 32 * height) {
      const int row = first + tile::lane() * height;
      const int own = lesser(row, Config::kKeys - height);
      const RowRange box = Variant::Keys::stored(
          arguments_.problem, {rows.batch, rows.head, rows.first + own, rows.count - own});
      ring.wait_until_empty(step);
      if (row != own) continue;
      // Even a hint that changes nothing slows a load.
      if (arguments_.streams) {
        tile.load_part(map, box, row, height, ring.full(step), ptx::cache_policy(true));
      } else {
        tile.load_part(map, box, row, height, ring.full(step));
      }
    }
    __syncwarp();
    if (tile::lane() == 0) {
      publish();
      ring.full(step).arrive_expecting(Tile::bytes_of(map));
    }
  }

  const PackedArguments& arguments_;
  ForwardShared<Config>& shared_;
  int tiles_to_pass_;
};

}  // namespace sdpa_ext::flash
