// The shape of a kernel that carries tangents.
#pragma once

namespace sdpa_ext::flash {

// A block owns one side of its tile for a whole work tile, and streams the other.
struct TangentTile {
  int queries;
  int keys;
  int stages;  // Buffers of what it streams.
  int own_stages = 1;
};

}  // namespace sdpa_ext::flash
