#include "launch/flash/tensor_map.h"

#include <cudaTypedefs.h>

#include <bit>
#include <string>

#include "launch/probes.h"
#include "launch/runtime.h"

namespace sdpa_ext::flash {
namespace {

// Found through the runtime, so that the library loads where there is no driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  cuda::check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                               cudaEnableDefault),
              "finding the driver's tensor map encoder");
  if (function == nullptr) throw cuda::TensorMapRefused("the driver has no tensor maps");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

// The encoder needs a current context, which a thread gets only with its first runtime call.
void make_context_current() {
  int device = 0;
  cuda::check(cudaGetDevice(&device), "finding the current device");
  cuda::check(cudaSetDevice(device), "making the device's context current");
}

ptx::TensorDescriptor encode(const RowTensor& tensor, cuuint32_t bytes, int columns, int tile_rows,
                             int box_columns, BoxOptions options) {
  static const auto encoder = find_encoder();
  cuuint64_t sizes[5], strides[5];
  cuuint32_t box[5], dims = 0;
  const auto add_dim = [&](cuuint64_t size, cuuint64_t stride, cuuint32_t box_size) {
    sizes[dims] = size, strides[dims] = stride, box[dims++] = box_size;
  };
  add_dim(columns, bytes, box_columns);
  if (const int heads = options.packed_heads) add_dim(heads, tensor.head_stride * bytes, heads);
  add_dim(tile_rows, tensor.row_stride * bytes, tile_rows);
  add_dim(1u << TensorMap::kLowBits, TensorMap::kUnitBytes, 1);
  add_dim(2u * TensorMap::kHighOrigin, cuuint64_t{TensorMap::kUnitBytes} << TensorMap::kLowBits, 1);
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  const auto type = bytes == 4 ? CU_TENSOR_MAP_DATA_TYPE_UINT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  const auto promotion = options.fetches_pairs ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                               : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;

  const cuuint32_t rank = cuda::probes.refuse_tensor_maps ? 0 : dims;

  CUtensorMap map;
  const auto attempt = [&] {
    return encoder(&map, type, rank, tensor.data, sizes, strides + 1, box, steps,
                   CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, promotion,
                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult result = attempt();
  if (result != CUDA_SUCCESS) {
    make_context_current();
    result = attempt();
  }
  if (result != CUDA_SUCCESS) {
    throw cuda::TensorMapRefused("the driver refused a tensor map, with error " +
                                 std::to_string(result));
  }
  return std::bit_cast<ptx::TensorDescriptor>(map);
}

}  // namespace

TensorMap make_tensor_map(const RowTensor& tensor, DType dtype, int columns, int tile_rows,
                          Columns kind, BoxOptions options) {
  const int bytes = size_of(dtype);
  const int atom = 128 / bytes;
  const int unit = TensorMap::kUnitBytes / bytes;
  TensorMap map{.batch_stride = tensor.batch_stride / unit,
                .head_stride = tensor.head_stride / unit,
                .row_stride = tensor.row_stride / unit};
  if (kind == Columns::HeadDim) {
    map.whole_atoms = columns / atom;
    map.row_bytes = columns * bytes;
    if (columns % atom != 0) {
      map.narrow = encode(tensor, bytes, columns, tile_rows, columns % atom, options);
    }
  }
  if (kind == Columns::Keys || map.whole_atoms > 0)
    map.whole = encode(tensor, bytes, columns, tile_rows, atom, options);
  return map;
}

}  // namespace sdpa_ext::flash
