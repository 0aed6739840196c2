// A mod and a BlockMask as the CUDA kernels take them: source to compile, and plain arguments.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "device/kv/block_lists.h"

namespace sdpa_ext {

struct BoundMod {
  // Defines UserMod (jit/emitter.h). It lives as long as the process, so its address identifies it.
  const std::string* source = nullptr;
  std::vector<int64_t> words;  // UserMod::words; never empty.
  BlockLists blocks;
  bool exact_maximum = false;  // A row's saved shift must be its largest score.
  bool changes_scores = false;
  bool masks = false;
  bool mask_reads_batch = false;
  bool mask_reads_head = false;
};

}  // namespace sdpa_ext
