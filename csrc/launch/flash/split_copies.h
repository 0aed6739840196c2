// The split copies of the float32 tensors that a flash kernel streams (split_tile.cuh).
#pragma once

#include "device/sm90/forward/arguments.h"
#include "launch/kernels.h"

namespace sdpa_ext::flash {

// Makes those of the key and value, with rows of `dim`, and has `arguments` stream them. They take
// the place of any of `unwritten`, the gradients to come, that has such rows. 16 bits need none.
// The kernel that streams them must come next.
void split_keys(ForwardArguments& arguments, int dim, int tile_keys, cuda::Context&,
                const Gradients& unwritten = {});

}  // namespace sdpa_ext::flash
