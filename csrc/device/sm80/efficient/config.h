// How a block of an efficient kernel divides its work and its shared memory.
//
// Every pass keeps some `rows` resident and streams tiles of `columns` past them:
//
//   pass                 resident           streamed           accumulates
//   Forward              query              key, value         out
//   QueryGradient        query, grad_out    key, value         grad_query
//   KeyValueGradient     key, value         query, grad_out    grad_key, grad_value
//   MaskGradient         query, grad_out    key, value         one tile of grad_mask
#pragma once

#include "device/problem/dropout.h"

namespace sdpa_ext::efficient {

struct Arguments;

enum class Pass { Forward, QueryGradient, KeyValueGradient, MaskGradient };

// Where the resident rows stay. They reach the registers through the streamed tiles' memory.
enum class Home { Shared, Registers };

// What a backward needs to know of one query.
struct alignas(16) LseAndDelta {
  float offset;  // With `shift`, the query's tile::Log2Lse.
  float delta;   // grad_out . out - grad_lse
  float shift;
};

struct Config {
  Pass pass;
  int element_bytes;
  int dim;            // Serves head and value dims up to this; zeros fill the rest.
  int rows;           // Of a block.
  int columns;        // Of a streamed tile.
  int warp_rows;      // 16, or 32 to halve the reads of each streamed tile.
  int slices;         // Warps that share the same rows, each with a slice of the dim.
  int stages;         // 2 loads the next tile during this one's products.
  int blocks_per_sm;  // Blocks that should fit a multiprocessor together, which bounds the
                      // registers.
  Home home = Home::Shared;
  bool is_alternative = false;  // To a usual row, as plan/efficient_choice.h chooses.

  constexpr int warps() const { return rows / warp_rows * slices; }
  constexpr bool transposed() const { return pass == Pass::KeyValueGradient; }
  constexpr int products() const { return pass == Pass::Forward ? 2 : transposed() ? 4 : 3; }
  // Wide rows leave the mask's own pass such small tiles that this one is a better source of dS.
  constexpr bool can_add_grad_scores() const { return pass == Pass::QueryGradient && dim > 128; }
  // Wide float32 rows leave every pass such small tiles that memory is a cheaper source of dS.
  constexpr bool can_share_grad_scores() const { return element_bytes == 4 && dim > 128; }
  constexpr int resident_tiles() const { return pass == Pass::Forward ? 1 : 2; }

  // A float32 tile is followed by a factor for each row.
  constexpr int tile_bytes(int tile_rows) const {
    return tile_rows * dim * element_bytes +
           (element_bytes == 4 ? round_up(tile_rows * 4, 128) : 0);
  }

  // Shared memory holds the resident tiles, the stages, the queries' LSE and delta, the partial
  // scores that slices exchange, and a forward's DropoutStream, in that order.
  constexpr int stage_offset(int stage) const {
    const int first = home == Home::Shared ? resident_tiles() * tile_bytes(rows) : 0;
    return first + stage * 2 * tile_bytes(columns);
  }
  constexpr int lse_delta_offset() const {
    return greater(stage_offset(stages), resident_tiles() * tile_bytes(rows));
  }
  constexpr int exchange_offset() const {
    const int queries = pass == Pass::Forward ? 0 : transposed() ? stages * columns : rows;
    return lse_delta_offset() + queries * static_cast<int>(sizeof(LseAndDelta));
  }
  constexpr int dropout_offset() const {
    return exchange_offset() + (slices > 1 ? resident_tiles() * slices * rows * columns * 4 : 0);
  }
  constexpr int shared_memory() const {
    return dropout_offset() + (pass == Pass::Forward ? static_cast<int>(sizeof(DropoutStream)) : 0);
  }
};

// A kernel's one template argument: a Config, its element type and variant, and what follows.
template <class ElementType, class VariantType, Config kGiven>
struct Shape {
  using Element = ElementType;
  using Variant = VariantType;
  using Arguments = efficient::Arguments;
  using User = typename Variant::User;
  static constexpr Config kConfig = kGiven;
  static constexpr int shared_bytes() { return kGiven.shared_memory(); }

  static constexpr int kDim = kGiven.dim;
  static constexpr int kRows = kGiven.rows;
  static constexpr int kColumns = kGiven.columns;
  static constexpr int kWarpRows = kGiven.warp_rows;
  static constexpr int kSlices = kGiven.slices;
  static constexpr int kStages = kGiven.stages;
  static constexpr int kBlocksPerSm = kGiven.blocks_per_sm;
  static constexpr int kWarps = kGiven.warps();
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kStrips = kWarpRows / 16;  // A strip is the 16 rows of one fragment.
  static constexpr int kSliceDim = kDim / kSlices;
  static constexpr bool kBackward = kGiven.pass != Pass::Forward;
  static constexpr bool kTransposed = kGiven.transposed();
  static constexpr bool kAddsGradScores = kGiven.can_add_grad_scores();
  static constexpr bool kSharesGradScores = kGiven.can_share_grad_scores();
  static constexpr bool kInRegisters = kGiven.home == Home::Registers;
  static constexpr bool kSplit = sizeof(Element) == 4;  // See tile/split.cuh.

  static_assert(sizeof(Element) == kGiven.element_bytes);
  static_assert(kStrips == 1 || kStrips == 2);
  static_assert(kColumns % 16 == 0 && kSliceDim % 32 == 0);
};

}  // namespace sdpa_ext::efficient
