#include "cuda/mask/score_bound.h"

#include "cuda/mask/values.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/runtime.cuh"

namespace sdpa_ext::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerMultiprocessor = 4;
constexpr int kLanesPerRow = 8;
constexpr int kRowsInFlight = 4;
constexpr int kRowsPerPass = kThreads / kLanesPerRow * kRowsInFlight;

SDPA_DEVICE float sum_of_squares(uint4 vector) {
  float sum = 0.f;
  for (const uint32_t word : {vector.x, vector.y, vector.z, vector.w}) {
    const float2 pair = ptx::unpack<__half>(word);
    sum += pair.x * pair.x + pair.y * pair.y;
  }
  return sum;
}

// Whether a row in this thread's share of a tensor breaks the bound, or holds a NaN. Two scores
// differ by at most 2 * |scale| * n^2, where n is the largest norm of a query or key.
SDPA_DEVICE bool has_large_row(const Problem& problem, const RowTensor& tensor, int heads,
                               int length) {
  const int passes_per_head = ceil_div(length, kRowsPerPass);
  const int64_t passes = int64_t{problem.batch} * heads * passes_per_head;
  bool found = false;
  for (int64_t pass = blockIdx.x; pass < passes; pass += gridDim.x) {
    const int64_t plane = pass / passes_per_head;
    const __half* rows = tensor.row<__half>(plane / heads, plane % heads, 0);
    const int first_row =
        pass % passes_per_head * kRowsPerPass + threadIdx.x / kLanesPerRow * kRowsInFlight;
    float squares[kRowsInFlight] = {};
    for (int column = threadIdx.x % kLanesPerRow * 8; column < problem.head_dim;
         column += kLanesPerRow * 8) {
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        const __half* row = rows + lesser(first_row + i, length - 1) * tensor.row_stride;
        squares[i] += sum_of_squares(__ldg(reinterpret_cast<const uint4*>(row + column)));
      }
    }
#pragma unroll
    for (float square : squares) {
      for (int distance = 1; distance < kLanesPerRow; distance *= 2) {
        square += __shfl_xor_sync(~0u, square, distance);
      }
      found |= !(2.f * fabsf(problem.scale) * square <= kWidestFloat16Spread);
    }
  }
  return found;
}

// Any block that finds a large row rewrites the whole summary, so blocks need not meet.
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    score_bound_kernel(const __grid_constant__ Problem problem, uint8_t* cells, int64_t cell_count,
                       const uint8_t* hides_faint, int64_t band_count) {
  bool relied_on = false;
  for (int64_t band = threadIdx.x; band < band_count; band += kThreads) {
    relied_on |= hides_faint[band] != 0;
  }
  if (!__syncthreads_or(relied_on)) return;
  const bool large_key = has_large_row(problem, problem.key, problem.kv_heads, problem.key_length);
  const bool large_query =
      has_large_row(problem, problem.query, problem.heads, problem.query_length);
  if (!__syncthreads_or(large_key || large_query)) return;
  for (int64_t cell = threadIdx.x; cell < cell_count; cell += kThreads) {
    if (cells[cell] == kHidden) cells[cell] = kMixed;
  }
}

}  // namespace

void enforce_score_bound(const Problem& problem, const ScanPlan& plan, uint8_t* cells,
                         const uint8_t* hides_faint, Context& context) {
  const dim3 blocks(kBlocksPerMultiprocessor * context.hardware.multiprocessors);
  launch<score_bound_kernel>({blocks, kThreads}, context, problem, cells, plan.cell_count(),
                             hides_faint, plan.band_count());
}

}  // namespace sdpa_ext::cuda
