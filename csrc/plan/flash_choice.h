// Which row of the flash kernels' table runs a problem: its usual one (tuning.h), or an alternative
// that is estimated to be faster.
#pragma once

#include "plan/dq_strategy.h"
#include "plan/flash_estimates.h"

namespace sdpa_ext::flash {

template <class Row>
struct Choice {
  const Row* row = nullptr;  // Null if the table has none that serves the problem.
  double microseconds = INFINITY;
};

// usual_of(variant) gives a usual row, or null. Bias rows serve Bits too, and General rows all.
template <class Table, class Usual, class Filter>
auto choose_among(const Table& table, const Problem& problem, VariantName variant, AllowedRows rows,
                  const Hardware& hardware, Usual usual_of, Filter admits, auto estimate) {
  using Chosen = Choice<std::remove_cvref_t<decltype(*table.begin())>>;
  if (rows.forces_one_of(table.size())) return Chosen{&table[rows.forced]};
  const VariantName also = variant == VariantName::Bits ? VariantName::Bias : variant;
  Chosen best{usual_of(variant)};
  if (const auto* other = also != variant ? usual_of(also) : nullptr) {
    if (best.row == nullptr || other->key.width() < best.row->key.width()) best.row = other;
  }
  if (best.row == nullptr) best.row = usual_of(VariantName::General);
  if (best.row != nullptr) best.microseconds = estimate(*best.row, problem, hardware);
  if (!rows.alternatives) return best;
  const auto consider = [&](VariantName wanted) {
    for (const auto& row : rows_for(table, wanted, problem.dtype)) {
      if (!row.key.is_alternative() || !is_near_enough(row.key.head_dim, problem) ||
          !serves(row, problem) || !admits(row)) {
        continue;
      }
      const double microseconds = estimate(row, problem, hardware);
      if (microseconds < best.microseconds) best = {&row, microseconds};
    }
  };
  consider(variant);
  if (also != variant) consider(also);
  return best;
}

template <class Table>
auto choose_forward(const Table& table, const Problem& problem, VariantName variant,
                    const Hardware& hardware, AllowedRows rows = {}) {
  // Blocks that share a multiprocessor hide each other's starts, which long sequences do not need.
  const bool is_long = lesser(problem.query_length, problem.key_length) > 512;
  return choose_among(
      table, problem, variant, rows, hardware,
      [&](VariantName wanted) { return find_row(table, problem, wanted); },
      [&](const FlashTile& row) { return row.blocks_per_sm == 1 || !is_long; }, estimate_forward);
}

// With `avoids_accumulator`, dQ has a pass of its own wherever a row has one.
template <class Table>
auto choose_backward(const Table& table, const Problem& problem, VariantName variant,
                     MaskGradientRoute route, bool avoids_accumulator, const Hardware& hardware,
                     AllowedRows rows = {}) {
  int keys_against = avoids_accumulator ? 0 : keys_against_a_pass(problem);
  // That route stores the dS which the kernel puts in shared memory for the sake of dQ.
  if (route == MaskGradientRoute::Rows) keys_against = kTooManyForAPass;
  const auto admits = [&](const FlashTile& row) {
    return row.splits_dq ? keys_against <= row.dq_most_keys
                         : !avoids_accumulator || problem.key_length <= row.keys;
  };
  return choose_among(
      table, problem, variant, rows, hardware,
      [&](VariantName wanted) { return find_backward_row(table, problem, wanted, keys_against); },
      admits, estimate_backward);
}

}  // namespace sdpa_ext::flash
