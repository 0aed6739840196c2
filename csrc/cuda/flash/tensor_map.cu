#include "cuda/flash/tensor_map.h"

#include <cudaTypedefs.h>

#include "cuda/runtime.cuh"

namespace sdpa_ext::flash {
namespace {

// Found through the runtime, so that the library loads where there is no driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  cuda::check(
      cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
      "finding the driver's tensor map encoder");
  if (function == nullptr) throw std::runtime_error("sdpa_ext: this driver has no tensor maps");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

// The encoder needs a current context, which a thread gets only with its first runtime call.
void make_context_current() {
  int device = 0;
  cuda::check(cudaGetDevice(&device), "finding the current device");
  cuda::check(cudaSetDevice(device), "making the device's context current");
}

}  // namespace

CUtensorMap make_tensor_map(const RowTensor& tensor, DType dtype, int batch, int heads, int columns,
                            int tile_rows) {
  static const auto encoder = find_encoder();
  const cuuint64_t bytes = size_of(dtype);
  const cuuint64_t row_bytes = tensor.row_stride * bytes;
  const cuuint64_t sizes[] = {cuuint64_t(columns), cuuint64_t(tile_rows), 2 * cuuint64_t{kMaxLength},
                              cuuint64_t(heads), cuuint64_t(batch)};
  const cuuint64_t strides[] = {row_bytes, row_bytes, tensor.head_stride * bytes,
                                tensor.batch_stride * bytes};
  const cuuint32_t box[] = {cuuint32_t(128 / bytes), cuuint32_t(tile_rows), 1, 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  const uintptr_t origin = reinterpret_cast<uintptr_t>(tensor.data) - tile_rows * row_bytes;

  CUtensorMap map;
  const auto encode = [&] {
    return encoder(&map, bytes == 4 ? CU_TENSOR_MAP_DATA_TYPE_UINT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
                   5, reinterpret_cast<void*>(origin), sizes, strides, box, steps,
                   CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult result = encode();
  if (result != CUDA_SUCCESS) {
    make_context_current();
    result = encode();
  }
  if (result != CUDA_SUCCESS) {
    throw std::runtime_error("sdpa_ext: the driver refused a tensor map, with error " +
                             std::to_string(result));
  }
  return map;
}

}  // namespace sdpa_ext::flash
