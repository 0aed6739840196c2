// Joins attention over disjoint sets of keys: a block's warps first, then a row's splits. The order
// depends on the plan alone, so results repeat bit for bit.
#pragma once

#include "cuda/decode/work.cuh"
#include "cuda/ptx/ordering.cuh"
#include "cuda/tile/fragment.cuh"

namespace sdpa_ext::cuda::decode {

// Four columns of one row's attention over some keys, not yet divided by the sum of the weights.
// A weight is exp(score - shift).
struct Partial {
  static constexpr int kColumns = 4;

  float shift = -tile::kInfinity;
  float sum = 0.f;
  float4 total = {0.f, 0.f, 0.f, 0.f};

  SDPA_DEVICE static Partial from(RowStatistics statistics, float4 mean) {
    const float sum = ptx::exp2(statistics.log_sum * tile::kLog2E);
    return {sum == 0.f ? -tile::kInfinity : statistics.shift,
            sum,
            {mean.x * sum, mean.y * sum, mean.z * sum, mean.w * sum}};
  }

  SDPA_DEVICE void absorb(const Partial& other) {
    const float largest = fmaxf(shift, other.shift);
    const float origin = largest == -tile::kInfinity ? 0.f : largest;
    const float own_factor = ptx::exp2((shift - origin) * tile::kLog2E);
    const float other_factor = ptx::exp2((other.shift - origin) * tile::kLog2E);
    const auto mix = [&](float a, float b) { return a * own_factor + b * other_factor; };
    *this = {largest,
             mix(sum, other.sum),
             {mix(total.x, other.total.x), mix(total.y, other.total.y), mix(total.z, other.total.z),
              mix(total.w, other.total.w)}};
  }

  SDPA_DEVICE Partial of_lane_at(int distance) const {
    const auto get = [&](float x) { return __shfl_xor_sync(tile::kWholeWarp, x, distance); };
    return {get(shift), get(sum), {get(total.x), get(total.y), get(total.z), get(total.w)}};
  }

  SDPA_DEVICE float4 mean() const {
    const float gain = sum == 0.f ? 0.f : ptx::reciprocal(sum);
    return {total.x * gain, total.y * gain, total.z * gain, total.w * gain};
  }

  SDPA_DEVICE RowStatistics statistics() const {
    return {sum == 0.f ? 0.f : shift, ptx::log2(sum) * tile::kLn2};
  }
};

// Writes four columns of a finished row. The thread with the first four writes the LSE too.
template <class Element>
SDPA_DEVICE void write_result(const Arguments& arguments, const Sequence& sequence, int batch,
                              Row row, int column, Partial partial) {
  const Problem& problem = arguments.problem;
  const Outputs& outputs = arguments.outputs;
  if (row.query >= sequence.query_length) return;
  if (problem.sinks != nullptr) partial.absorb({problem.sinks[row.head], 1.f});
  const int position = sequence.query_begin + row.query;
  const float4 mean = partial.mean();
  *reinterpret_cast<uint2*>(outputs.out.row<Element>(batch, row.head, position) + column) = {
      ptx::pack<Element>(mean.x, mean.y), ptx::pack<Element>(mean.z, mean.w)};
  if (column != 0) return;
  const RowStatistics statistics = partial.statistics();
  const int64_t index = problem.row_index(batch, row.head, position);
  if (outputs.lse != nullptr) outputs.lse[index] = statistics.shift + statistics.log_sum;
  if (outputs.statistics != nullptr) outputs.statistics[index] = statistics;
}

SDPA_DEVICE void write_split(const Arguments& arguments, const Work& work, Row row, int column,
                             const Partial& partial) {
  const Problem& problem = arguments.problem;
  const int64_t row_index =
      (int64_t{work.batch} * problem.heads + row.head) * problem.query_length + row.query;
  const int64_t index = row_index * arguments.plan.splits + work.split;
  *reinterpret_cast<float4*>(arguments.split_values + index * problem.value_dim + column) =
      partial.mean();
  if (column == 0) arguments.split_statistics[index] = partial.statistics();
}

constexpr int kMergeThreads = 128;
constexpr int kSplitsInFlight = 4;

// A team of neighbouring lanes, a power of two up to 32, shares the splits of four columns.
template <class Element>
__global__ void __launch_bounds__(kMergeThreads)
    merge_splits_kernel(const __grid_constant__ Arguments arguments, int team_size) {
  const Problem& problem = arguments.problem;
  const int splits = arguments.plan.splits;
  const int member = threadIdx.x % team_size;
  const int teams_per_row = problem.value_dim / Partial::kColumns;
  const int64_t team = int64_t{blockIdx.x} * (kMergeThreads / team_size) + threadIdx.x / team_size;
  const int column = team % teams_per_row * Partial::kColumns;
  const int64_t row_index = team / teams_per_row;
  const bool exists = row_index < int64_t{problem.batch} * problem.heads * problem.query_length;

#if __CUDA_ARCH__ >= 900
  ptx::wait_for_previous_kernel();
#endif
  Partial partial;
  for (int first = member; first < splits && exists; first += kSplitsInFlight * team_size) {
    RowStatistics statistics[kSplitsInFlight];
    float4 means[kSplitsInFlight];
#pragma unroll
    for (int i = 0; i < kSplitsInFlight; ++i) {
      const int64_t index = row_index * splits + lesser(first + i * team_size, splits - 1);
      statistics[i] = arguments.split_statistics[index];
      means[i] = *reinterpret_cast<const float4*>(arguments.split_values +
                                                  index * problem.value_dim + column);
    }
#pragma unroll
    for (int i = 0; i < kSplitsInFlight; ++i) {
      if (first + i * team_size < splits) partial.absorb(Partial::from(statistics[i], means[i]));
    }
  }
  for (int distance = 1; distance < team_size; distance *= 2) {
    partial.absorb(partial.of_lane_at(distance));
  }
  if (!exists || member != 0) return;
  const int64_t head_index = row_index / problem.query_length;
  const int batch = head_index / problem.heads;
  const Row row{static_cast<int>(head_index % problem.heads),
                static_cast<int>(row_index % problem.query_length)};
  write_result<Element>(arguments, sequence_of(problem, batch), batch, row, column, partial);
}

}  // namespace sdpa_ext::cuda::decode
