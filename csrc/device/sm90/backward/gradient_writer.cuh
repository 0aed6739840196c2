// How a consumer warp's gradients leave the backward kernel: through its warpgroup's staging buffer
// where there is one, and otherwise from registers.
#pragma once

#include "device/sm90/backward/layout.cuh"

namespace sdpa_ext::flash {

template <class Config>
class GradientWriter {
  using Element = typename Config::Element;

 public:
  using GradQuery = tile::Fragment<Config::kOwnQueries>[Config::kOwnAtoms];

  SDPA_DEVICE GradientWriter(const BackwardArguments& arguments, BackwardShared<Config>& shared,
                             int warp)
      : arguments_(arguments), problem_(arguments.problem), shared_(shared), warp_(warp) {}

  // One step's share of dQ.
  SDPA_DEVICE void write_query(const GradQuery& gradient, uint32_t work, uint32_t step) {
    if (arguments_.blocks.accumulator == nullptr) {
      store_query(gradient, shared_.work[work].batch, shared_.step[step]);
    } else if constexpr (Config::kStaging) {
      send({StagedItem::GradQuery, 0, false, step}, [&] {
#pragma unroll
        for (int atom = 0; atom < Config::kOwnAtoms; ++atom) {
          shared_.staging[warpgroup()].put_grad_query(4 * atom + warp_ % 4, gradient[atom]);
        }
      });
    } else {
      const int block = shared_.step[step].block;
      const Turn turn = shared_.turn[step];
      turn.take(TurnWords::word(arguments_.turns.of_queries, block, warp_),
                [&] { add_query(gradient, block); });
    }
  }

  // A work's dK or dV, times `gain`.
  template <StagedItem::Kind kKind, int kColumns>
  SDPA_DEVICE void write_rows(const tile::Fragment<kColumns>& gradient, float gain, uint32_t work) {
    const RowRange rows = shared_.work[work].gradient_rows(0);
    constexpr bool kKey = kKind == StagedItem::KeyRows;
    const int columns = kKey ? problem_.head_dim : problem_.value_dim;
    const RowTensor& accumulator =
        kKey ? arguments_.splits.key_accumulator : arguments_.splits.value_accumulator;
    if (accumulator.data != nullptr) {
      in_order_of_splits(shared_.work[work], kKey, [&] {
        for_each_row<float>(accumulator, rows, [&](float* row, int half) {
          add_row(row, columns, gradient, half, gain);
        });
      });
    } else if constexpr (Config::kStaging) {
#pragma unroll
      for (int atom = 0; 64 * atom < kColumns; atom += Config::Box::kAtoms) {
        const bool last = kKey && 64 * (atom + Config::Box::kAtoms) >= kColumns;
        send({kKind, static_cast<uint8_t>(atom), last, work},
             [&] { shared_.staging[warpgroup()].put_rows(warp_ % 4 * 16, gradient, atom, gain); });
      }
      return;
    } else {
      const RowTensor& target = kKey ? arguments_.gradients.key : arguments_.gradients.value;
      for_each_row<Element>(target, rows, [&](Element* row, int half) {
        tile::store_row(row, columns, gradient, half, gain);
      });
    }
    if (kKey && Config::kPostprocesses) send({StagedItem::Nothing, 0, true, work}, [] {});
  }

  SDPA_DEVICE void close() {
    if constexpr (Config::kHasStoreWarp) {
      for (int i = 0; i < arguments_.store_warps; ++i) send({StagedItem::End}, [] {});
    }
  }

 private:
  template <class Fill>
  SDPA_DEVICE void send(StagedItem staged, Fill fill) {
    Ring<1>& ring = shared_.staging_rings[warpgroup()];
    ring.wait_until_empty(items_);
    fill();
    if (warp_ % 4 == 0 && ptx::elect_one()) shared_.staged_items[warpgroup()] = staged;
    ring.mark_full(items_++);
  }

  template <class Add>
  SDPA_DEVICE void in_order_of_splits(const BackwardWork& work, bool of_key, Add add) const {
    const Divisor& splits = arguments_.splits.count;
    const int tile = (work.batch_head * arguments_.queue.schedule.tiles + work.part) / splits;
    const uint32_t split = work.part % splits;
    Turn{split, split + 1}.take(
        TurnWords::word(arguments_.turns.of_keys, 2 * tile + !of_key, warp_), add);
  }

  // Calls visit(fragment, chunk) on the warp's chunks of the head dim that exist.
  template <class Visitor>
  SDPA_DEVICE void for_each_chunk(const GradQuery& gradient, Visitor visit) const {
#pragma unroll
    for (int atom = 0; atom < Config::kOwnAtoms; ++atom) {
      const int chunk = 4 * (Config::first_own_atom(warpgroup()) + atom) + warp_ % 4;
      if (chunk < arguments_.blocks.chunks) visit(gradient[atom], chunk);
    }
  }

  SDPA_DEVICE void add_query(const GradQuery& gradient, int block) const {
    const QueryBlocks& blocks = arguments_.blocks;
    for_each_chunk(gradient, [&](const auto& fragment, int chunk) {
      add_from_registers(
          blocks.accumulator + accumulator_index(block, blocks.chunks, chunk, Config::kQueries,
                                                 Config::first_own_query(warpgroup())),
          fragment);
    });
  }

  SDPA_DEVICE void store_query(const GradQuery& gradient, int batch, BackwardStep step) const {
    const RowTensor& target = arguments_.gradients.query;
    const int query = step.first_query + Config::first_own_query(warpgroup());
    for_each_chunk(gradient, [&](const auto& fragment, int chunk) {
      store_transposed(target.row<Element>(batch, step.head, query) + 16 * chunk, target.row_stride,
                       problem_.query_length - query, problem_.head_dim - 16 * chunk, fragment,
                       problem_.scale);
    });
  }

  // Calls visit(row, half) on the lane's two of a work's `rows`, with null for one that is absent.
  template <class Target, class Visitor>
  SDPA_DEVICE void for_each_row(const RowTensor& tensor, const RowRange& rows,
                                Visitor visit) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = 16 * warp_ + tile::first_row_of_lane() + 8 * half;
      visit(
          row < rows.count ? tensor.row<Target>(rows.batch, rows.head, rows.first + row) : nullptr,
          half);
    }
  }

  SDPA_DEVICE int warpgroup() const { return warp_ / 4; }

  const BackwardArguments& arguments_;
  const Problem& problem_;
  BackwardShared<Config>& shared_;
  const uint32_t warp_;
  uint32_t items_ = 0;
};

}  // namespace sdpa_ext::flash
