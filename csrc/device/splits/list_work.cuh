// The one block that fills a WorkList.
#pragma once

#include "device/kv/uncovered_rows.cuh"
#include "device/ptx/ordering.cuh"
#include "device/splits/work_list.h"
#include "device/tile/fragment.cuh"

namespace sdpa_ext::listing {

constexpr int kThreads = uncovered::kThreads;
constexpr int kWarps = kThreads / 32;

// Sequences are sorted into classes: by list, and then by length in quarters of an octave.
constexpr int kClassesInList = kThreads / 2;

SDPA_DEVICE int class_of(const Demand& demand, int splits) {
  const float steps = ceil_div(demand.most_steps, splits) + 1;
  const int quarters = (__float_as_int(steps) - __float_as_int(1.f)) >> 21;
  return (demand.is_narrow() ? 2 : 1) * kClassesInList - 1 - quarters;
}

template <class T>
struct Sums {
  T through_own;  // Over the threads up to this one.
  T all;
};

// The whole block calls it.
template <class T>
SDPA_DEVICE Sums<T> block_sums(T value) {
  __shared__ T of_warp[kWarps];
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T below = __shfl_up_sync(tile::kWholeWarp, value, distance);
    if (tile::lane() >= distance) value += below;
  }
  __syncthreads();
  if (tile::lane() == 31) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  Sums<T> sums{value, 0};
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    sums.all += of_warp[warp];
    if (warp < threadIdx.x / 32) sums.through_own += of_warp[warp];
  }
  return sums;
}

// The order within a class varies from run to run, and so do the slots. No result depends on them.
SDPA_DEVICE void list_work(const Problem& problem, const WorkList& list) {
  __shared__ int class_places[kThreads];
  __shared__ uint32_t used_slots;
  __shared__ int wide_sequences, most_narrow_steps;
  class_places[threadIdx.x] = 0;
  if (threadIdx.x == 0) used_slots = most_narrow_steps = 0;

  const int packs = list.packing.packs;
  const auto demand_of = [&](int batch) {
    return Demand::of(sequence_of(problem, batch), list.packing);
  };
  const Demand first = threadIdx.x < problem.batch ? demand_of(threadIdx.x) : Demand{};
  const auto for_own_sequences = [&](auto visit) {
    for (int batch = threadIdx.x; batch < problem.batch; batch += kThreads) {
      visit(batch, batch < kThreads ? first : demand_of(batch));
    }
  };
  const auto sum = [&](auto term) {
    float own = 0.f;
    for_own_sequences([&](int, const Demand& demand) { own += term(demand); });
    return block_sums(own).all * packs;
  };
  const float steps = sum([](const Demand& demand) { return demand.steps; });
  const float narrow_steps =
      sum([](const Demand& demand) { return demand.is_narrow() ? demand.steps : 0.f; });
  const int split_steps = choose_split_steps(steps, list.blocks, list.slots, sum);

  for_own_sequences([&](int, const Demand& demand) {
    atomicAdd(&class_places[class_of(demand, demand.splits(split_steps))], 1);
    if (list.slots == 0 && demand.is_narrow()) atomicMax(&most_narrow_steps, demand.most_steps);
  });
  __syncthreads();
  const int members = class_places[threadIdx.x];
  class_places[threadIdx.x] = block_sums(members).through_own - members;
  if (threadIdx.x == kClassesInList) wide_sequences = class_places[threadIdx.x];
  __syncthreads();

  // At first a sequence's `end` is the count of its own work tiles.
  __shared__ ListedSequence first_listed[kThreads];
  const auto listed_at = [&](int place) -> ListedSequence& {
    return place < kThreads ? first_listed[place] : list.sequences[place];
  };
  for_own_sequences([&](int batch, const Demand& demand) {
    const int splits = demand.splits(split_steps);
    const int work_tiles = demand.tiles * packs * splits;
    const int first_slot = splits > 1 ? atomicAdd(&used_slots, work_tiles) : 0;
    listed_at(atomicAdd(&class_places[class_of(demand, splits)], 1)) = {work_tiles, batch, splits,
                                                                        first_slot};
  });
  __syncthreads();

  __shared__ uint32_t wide_end;
  if (threadIdx.x == 0) wide_end = 0;
  uint32_t end = 0;
  for (int place = threadIdx.x; place - threadIdx.x < problem.batch; place += kThreads) {
    ListedSequence listed = place < problem.batch ? listed_at(place) : ListedSequence{};
    const Sums<int> sums = block_sums(listed.end);
    listed.end = end + sums.through_own;
    end += sums.all;
    if (place < problem.batch) list.sequences[place] = listed;
    if (place == wide_sequences - 1) wide_end = listed.end;
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  // With few work tiles, each has a block to itself anyway.
  const int narrow_blocks = wide_end > 0 ? choose_narrow_starters(list.blocks, steps, narrow_steps)
                            : end > list.blocks
                                ? choose_narrow_blocks(list.blocks, steps, most_narrow_steps)
                                : list.blocks;
  *list.counts = {{0, wide_end}, {wide_end, end}, used_slots, narrow_blocks};
}

// To spare a ragged batch one launch, it also clears the rows that no sequence covers.
__global__ void __launch_bounds__(kThreads)
    list_work_kernel(const __grid_constant__ Problem problem, const Outputs outputs,
                     const __grid_constant__ WorkList list) {
  ptx::allow_next_kernel();
  if (blockIdx.x == 0 && blockIdx.y == 0) list_work(problem, list);
  if (problem.is_ragged()) uncovered::clear_gaps(problem, uncovered::target_of(problem, outputs));
}

}  // namespace sdpa_ext::listing
