#include "launch/flash/mask_source.h"

#include "device/mask/pad.cuh"
#include "launch/element.cuh"
#include "launch/flash/tensor_map.h"
#include "launch/runtime.h"
#include "launch/user_mod.h"

namespace sdpa_ext::flash {
namespace {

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

MaskRoute general_route(const ScoreTensor& mask) {
  if (mask.dtype == DType::Float32 && tma_can_read(mask)) return MaskRoute::Aligned;
  return mask.key_stride == 1 ? MaskRoute::Skewed : MaskRoute::Direct;
}

}  // namespace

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
