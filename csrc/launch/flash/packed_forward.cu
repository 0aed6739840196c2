#include "launch/flash/packed_forward.h"

#include "device/kv/key_origins.cuh"
#include "device/sm90/forward/arguments.h"
#include "device/splits/list_work.cuh"
#include "device/splits/merge.cuh"
#include "launch/element.cuh"
#include "launch/flash/tensor_map.h"
#include "launch/probes.h"
#include "launch/runtime.h"
#include "plan/packing.h"

namespace sdpa_ext::flash {
namespace {

using namespace cuda;

// In one allocation, which costs the host less than several.
void allocate(WorkList& list, const Problem& problem, Context& context) {
  const size_t results = size_t{1} * list.slots * list.packing.rows();
  const auto place_at = [&](uintptr_t address) {
    const auto place = [&]<class T>(T*& pointer, size_t count) {
      pointer = reinterpret_cast<T*>(address);
      address += round_up<size_t>(count * sizeof(T), 128);
    };
    place(list.counts, 1);
    place(list.sequences, problem.batch);
    place(list.slot_tiles, list.slots);
    place(list.results.means, results * problem.value_dim);
    place(list.results.statistics, results);
    return address;
  };
  place_at(reinterpret_cast<uintptr_t>(context.allocate_bytes(place_at(0))));
}

const uint32_t* find_key_origins(const Problem& problem, Context& context) {
  if (!context.batch_invariant || !problem.has_mask()) return nullptr;
  uint32_t* found = context.allocate<uint32_t>(problem.batch);
  fill_bytes(found, 0xFF, problem.batch * sizeof(uint32_t), context);
  const dim3 blocks(problem.batch, ceil_div(4 * context.hardware.multiprocessors, problem.batch));
  with_element(problem.dtype, [&]<class Element>() {
    launch<origins::find_key_origins_kernel<Element>>({blocks, origins::kThreads}, context, problem,
                                                      found);
  });
  return found;
}

void merge(const Problem& problem, const Outputs& outputs, const WorkList& list,
           const Context& context) {
  if (list.slots == 0) return;
  const int loads = list.packing.rows() * problem.value_dim / Partial::kColumns;
  const dim3 blocks(lesser(list.slots, 4 * list.blocks),
                    lesser(ceil_div(loads, kMergeThreads * kSplitsInFlight), 8));
  with_element(problem.dtype, [&]<class Element>() {
    launch<merge_listed_kernel<Element>>({blocks, kMergeThreads, LaunchOrder::Early}, context,
                                         problem, outputs, list);
  });
}

}  // namespace

const FlashRow* find_packed_row(const Problem& problem, bool batch_invariant) {
  const auto rows = flash_forward_rows();
  if (const AllowedRows allowed = probes.forward_rows(/*selected=*/-1);
      allowed.forces_one_of(rows.size())) {
    return &rows[allowed.forced];
  }
  // An alternative is for when its one tile holds all the queries of a KV head with many keys.
  const auto suits = [&](const FlashRow& row) {
    return !row.key.is_alternative() ||
           (problem.key_length > 256 &&
            int64_t{problem.group_size()} * problem.query_length <= row.queries);
  };
  const VariantName variant = packed_variant_for(problem, batch_invariant);
  return find_row(rows, problem, variant, suits);
}

void packed_forward(const FlashRow& row, const Problem& problem, const Outputs& outputs,
                    Context& context) {
  const Packing packing = plan_packing(problem, row.queries, row.keys);
  const int box_keys = box_keys_of(problem, row.keys);
  const auto cache_map = [&](const RowTensor& cache, int dim) {
    return make_tensor_map(cache, problem.dtype, dim, box_keys, Columns::HeadDim,
                           {.fetches_pairs = dim % 128 == 0});
  };
  PackedArguments arguments{
      {.query =
           make_tensor_map(problem.query, problem.dtype, problem.head_dim, packing.queries.value(),
                           Columns::HeadDim, {.packed_heads = packing.heads.value()}),
       .key = cache_map(problem.key, problem.head_dim),
       .value = cache_map(problem.value, problem.value_dim),
       .problem = problem,
       .outputs = outputs,
       .group_size = Divisor(problem.group_size())},
      plan_work_list(problem, packing, context.hardware.multiprocessors * row.blocks_per_sm,
                     context.batch_invariant),
      box_keys,
      find_key_origins(problem, context),
      streams_keys(problem, packing, context.hardware)};
  WorkList& list = arguments.list;
  allocate(list, problem, context);
  if (!list.is_even()) {
    const dim3 blocks = problem.is_ragged() ? uncovered::grid_for(problem, list.blocks) : dim3(1);
    launch<listing::list_work_kernel>({blocks, listing::kThreads}, context, problem, outputs, list);
  }
  row.kernel->launch(&arguments, {static_cast<unsigned>(list.blocks)}, context, LaunchOrder::Early);
  merge(problem, outputs, list, context);
}

}  // namespace sdpa_ext::flash
