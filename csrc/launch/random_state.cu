#include "launch/random_state.h"

#include "device/problem/dropout.h"
#include "device/ptx/ordering.cuh"
#include "launch/runtime.h"

namespace sdpa_ext::cuda {
namespace {

// A thread draws one word, from a subsequence of its own.
__global__ void draw_kernel(const GeneratorPlace place, int64_t* random_state) {
  ptx::allow_next_kernel();
  const bool replays = place.replay_seed != nullptr;
  const uint64_t seed = replays ? *place.replay_seed : place.seed;
  const uint64_t offset = place.offset + (replays ? *place.replay_offset : 0);
  const DropoutStream drawn =
      dropout_stream(seed, offset / GeneratorPlace::kWordsTaken, 0, threadIdx.x);
  random_state[threadIdx.x] = (uint64_t{drawn.words[0]} << 32 | drawn.words[1]) % INT64_MAX;
}

}  // namespace

void draw_random_state(const GeneratorPlace& place, int64_t* random_state, const Context& context) {
  launch<draw_kernel>({1, 2}, context, place, random_state);
}

}  // namespace sdpa_ext::cuda
