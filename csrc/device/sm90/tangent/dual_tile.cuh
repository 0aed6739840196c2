// Tiles that travel with their tangents, and the product rule on them.
#pragma once

#include "device/sm90/pipeline/product.cuh"
#include "device/sm90/tangent/arguments.h"

namespace sdpa_ext::flash {

// To a producer this is one SharedTile.
template <class Tile>
struct DualTile : Dual<Tile> {
  SDPA_DEVICE static int bytes_of(const DualMap& map) { return 2 * Tile::bytes_of(map.primal); }
  SDPA_DEVICE void load(const DualMap& map, const RowRange& rows, ptx::Barrier& barrier) {
    this->primal.load(map.primal, rows, barrier);
    this->tangent.load(map.tangent, rows, barrier);
  }
  SDPA_DEVICE static void prefetch(const DualMap& map, const RowRange& rows) {
    Tile::prefetch(map.primal, rows);
    Tile::prefetch(map.tangent, rows);
  }

  SDPA_DEVICE Dual<SharedOperand<Tile::kAtomBytes, false>> across(int first_row = 0) const {
    return {this->primal.across(first_row), this->tangent.across(first_row)};
  }
  SDPA_DEVICE Dual<SharedOperand<Tile::kAtomBytes, true>> down() const {
    return {this->primal.down(), this->tangent.down()};
  }
};

template <class Element, int kColumns>
SDPA_DEVICE Dual<tile::Operand<kColumns>> to_operands(const Dual<tile::Fragment<kColumns>>& dual) {
  return {tile::to_operand<Element>(dual.primal), tile::to_operand<Element>(dual.tangent)};
}

// Starts sum (+)= the tangent of a * b, as two commits.
template <class Element, int kDepth, int kColumns, class A, class B>
SDPA_DEVICE void start_tangent_product(tile::Fragment<kColumns>& sum, Dual<A>& a, const Dual<B>& b,
                                       bool accumulate) {
  start_product<Element, kDepth>(sum, a.tangent, b.primal, accumulate);
  start_product<Element, kDepth>(sum, a.primal, b.tangent, true);
}

// Starts the product, and then its tangent: three commits.
template <class Element, int kDepth, int kColumns, class A, class B>
SDPA_DEVICE void start_dual_product(Dual<tile::Fragment<kColumns>>& sum, Dual<A>& a,
                                    const Dual<B>& b, bool accumulate) {
  start_product<Element, kDepth>(sum.primal, a.primal, b.primal, accumulate);
  start_tangent_product<Element, kDepth>(sum.tangent, a, b, accumulate);
}

template <int kLater, int kColumns>
SDPA_DEVICE void finish_product(Dual<tile::Fragment<kColumns>>& sum) {
  finish_product<kLater>(sum.primal);
  ptx::pin(sum.tangent.values);
}

}  // namespace sdpa_ext::flash
