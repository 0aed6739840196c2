#include "launch/flash/mask_source.h"

#include "device/mask/pad.cuh"
#include "device/score/score_mods.cuh"
#include "launch/element.cuh"
#include "launch/flash/tensor_map.h"
#include "launch/mask_bits.h"
#include "launch/runtime.h"
#include "launch/user_mod.h"
#include "plan/scan_plan.h"

namespace sdpa_ext::flash {
namespace {

bool tma_can_read(const ScoreTensor& mask) {
  const int64_t strides = mask.batch_stride | mask.head_stride | mask.query_stride;
  return mask.dtype != DType::Bool && mask.key_stride == 1 &&
         (reinterpret_cast<uintptr_t>(mask.data) | strides * size_of(mask.dtype)) % 16 == 0;
}

// No larger than the query, key and value, so that scratch memory stays linear in the length.
bool is_cheap_to_copy(const Problem& problem) {
  const int64_t rows = int64_t{problem.heads} * problem.query_length +
                       int64_t{2} * problem.kv_heads * problem.key_length;
  return PaddedShape(problem).size() <= problem.batch * rows * problem.head_dim;
}

ScoreTensor padded_copy(const Problem& problem, const BlockMap& map, cuda::Context& context) {
  const DType dtype = problem.dtype;
  const PaddedShape shape(problem);
  void* data = context.allocate_bytes(shape.size() * size_of(dtype));
  cuda::with_any_element(dtype, [&]<class Element>() {
    const dim3 blocks(shape.parts());
    cuda::launch<pad_mask_kernel<Element>>({blocks, kPadThreads, cuda::LaunchOrder::Early}, context,
                                           problem.mask, map, shape, problem.key_length,
                                           static_cast<Element*>(data));
  });
  const int64_t batch_head = int64_t{shape.queries} * shape.keys;
  return {data,
          dtype,
          shape.batch > 1 ? shape.heads * batch_head : 0,
          shape.heads > 1 ? batch_head : 0,
          shape.queries > 1 ? shape.keys : 0,
          1};
}

bool suits_bias_variant(const Problem& problem) {
  const ScoreTensor& mask = problem.mask;
  return mask.dtype == problem.dtype && (tma_can_read(mask) || is_cheap_to_copy(problem));
}

bool mask_comes_as_bits(const Problem& problem) {
  return problem.has_mask() && problem.mask.dtype == DType::Bool &&
         cuda::bits_are_cheap(problem, scan::plan_scan(problem, {}).entry_count());
}

MaskRoute general_route(const ScoreTensor& mask) {
  if (mask.dtype == DType::Float32 && tma_can_read(mask)) return MaskRoute::Aligned;
  return mask.key_stride == 1 ? MaskRoute::Skewed : MaskRoute::Direct;
}

}  // namespace

VariantName variant_for(const Problem& problem) {
  const bool adds_mask = problem.has_mask() && !mask_comes_as_bits(problem);
  if (!problem.scale_can_wait() || (adds_mask && !suits_bias_variant(problem))) {
    return VariantName::General;
  }
  if (const int options =
          problem.count(OptionEffect::Adds) + problem.count(OptionEffect::Transforms)) {
    if (options > 1 || problem.has_mask() || problem.has_dropout()) return VariantName::General;
    if (score::Alibi::is_on(problem)) return VariantName::Alibi;
    return score::Softcap<false>::is_usual(problem.softcap) ? VariantName::Softcap
                                                            : VariantName::General;
  }
  if (problem.has_dropout()) return VariantName::Dropout;
  if (!problem.has_mask()) return VariantName::Plain;
  return adds_mask ? VariantName::Bias : VariantName::Bits;
}

bool needs_a_pass_before(const Problem& problem) {
  return problem.has_mask() && !tma_can_read(problem.mask);
}

MaskSource prepare_mask(const Problem& problem, VariantName variant, int tile_queries,
                        cuda::Context& context, bool transposed_too) {
  MaskSource source{};
  if (context.tabulated_mod != nullptr ||
      (variant != VariantName::General && mask_comes_as_bits(problem))) {
    source.route = MaskRoute::Bits;
    source.blocks =
        context.tabulated_mod != nullptr
            ? context.tabulated_mod->tabulate(problem, transposed_too, source.bits, context)
            : cuda::map_bool_mask(problem, transposed_too, source.bits, context);
    return source;
  }
  source.blocks = cuda::map_blocks(problem, context);
  if (!problem.has_mask()) return source;
  source.route = variant == VariantName::General ? general_route(problem.mask) : MaskRoute::Aligned;
  if (source.route == MaskRoute::Aligned) {
    source.is_copy = !tma_can_read(problem.mask);
    source.aligned = source.is_copy ? padded_copy(problem, source.blocks, context) : problem.mask;
    source.aligned_keys = source.is_copy ? PaddedShape(problem).keys : problem.key_length;
  }
  return for_tiles_of(tile_queries, source);
}

MaskSource for_tiles_of(int tile_queries, MaskSource source) {
  if (source.route != MaskRoute::Aligned) return source;
  const ScoreTensor& mask = source.aligned;
  const bool one_row = mask.query_stride == 0 && size_of(mask.dtype) == 2;
  source.row_bits = one_row ? 0 : ~0u;
  source.map =
      make_tensor_map({mask.data, mask.batch_stride, mask.head_stride, mask.query_stride},
                      mask.dtype, source.aligned_keys, one_row ? 1 : tile_queries, Columns::Keys);
  return source;
}

}  // namespace sdpa_ext::flash
