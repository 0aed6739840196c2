// One attention call as plain data: what every kernel is given, whatever the caller's ranks,
// layouts and options were. Strides count elements.
//
//   score(i, j) = cap(scale * query[i] . key[j]) - slope * |i + diagonal - j| + mask(i, j)
//   out[i]      = sum_j dropout(softmax(score(i, .), sink))[j] * value[j]
//
// where cap(x) = softcap * tanh(x / softcap), and j runs over the keys that sequence.h makes
// visible to query i.
#pragma once

#include "device/problem/divisor.h"
#include "device/problem/options.h"

namespace sdpa_ext {

// Lengths are at most this, so sums and differences of two positions fit an int.
constexpr int kMaxLength = 1 << 29;

enum class DType : uint8_t { Float16, BFloat16, Float32, Float64, Bool };

SDPA_HOST_DEVICE constexpr int size_of(DType dtype) {
  return dtype == DType::Bool ? 1 : dtype == DType::Float64 ? 8 : dtype == DType::Float32 ? 4 : 2;
}

// A (batch, heads, length, dim) tensor. Its last dim is dense, and for the CUDA kernels `data`,
// every stride and `dim` are multiples of 16 bytes. Strides of an input may be 0, except the
// row stride of one with several rows. A ragged batch is packed along the rows, with batch
// stride 0.
struct RowTensor {
  void* data = nullptr;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t row_stride = 0;

  template <class Element>
  SDPA_HOST_DEVICE Element* row(int batch, int head, int index) const {
    return static_cast<Element*>(data) + batch * batch_stride + head * head_stride +
           index * row_stride;
  }
};

// A (batch, heads, queries, keys) tensor with any strides and alignment. A dim that broadcasts,
// or has size 1, has stride 0.
struct ScoreTensor {
  void* data = nullptr;
  DType dtype = DType::Bool;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t query_stride = 0;
  int64_t key_stride = 0;

  SDPA_HOST_DEVICE int64_t offset(int batch, int head, int query, int key) const {
    return batch * batch_stride + head * head_stride + query * query_stride + key * key_stride;
  }
};

// How far a query sees on each side of its diagonal; -1 is unbounded. Causal is right == 0.
struct Window {
  int left = -1;
  int right = -1;
  bool lower_right = false;  // The diagonal ends at the last key instead of starting at the first.

  SDPA_HOST_DEVICE bool bounded() const { return left >= 0 || right >= 0; }
};

// Where each sequence of a ragged batch starts: batch + 1 offsets on the device. A ragged batch
// has no mask.
struct Ragged {
  const int32_t* query_offsets = nullptr;
  const int32_t* key_offsets = nullptr;  // Null if the keys are paged.
  int total_queries = 0;
  int total_keys = 0;
};

// The keys and values of a ragged batch may lie in the pages of a cache, which are those tensors'
// batch entries. Such a problem has key lengths, and no backward.
struct Pages {
  const int32_t* table = nullptr;  // (batch, width): each sequence's pages, in order.
  int width = 0;
  int count = 0;
  Divisor size{};
};

// A place in a Philox generator's sequence. In a CUDA graph, each replay supplies the seed and
// part of the offset in device memory.
struct GeneratorPlace {
  static constexpr int kWordsTaken = 4;  // By a draw, from each subsequence.
  static constexpr uint64_t kNowhere = ~uint64_t{0};

  union {
    uint64_t seed;
    const int64_t* replay_seed;
  };
  uint64_t offset = kNowhere;
  const int64_t* replay_offset = nullptr;
};

struct Dropout {
  float probability = 0.f;
  int first_batch = 0;              // Of this problem, in a call that runs as several.
  int64_t* random_state = nullptr;  // Two words on the device: seed and offset.
  // A forward may draw those words itself, and then writes them there. That spares it a launch.
  GeneratorPlace generator{};

  SDPA_HOST_DEVICE bool draws() const { return generator.offset != GeneratorPlace::kNowhere; }
};

SDPA_HOST_DEVICE bool is_usual_cap(float softcap) {
  return softcap >= 0x1p-10f && softcap <= 128.f;
}

// No size is 0: empty problems never reach a kernel.
struct Problem {
  DType dtype = DType::Float32;
  int batch = 0;
  int heads = 0;
  int kv_heads = 0;      // Divides `heads`.
  int query_length = 0;  // In a ragged batch, a bound on each sequence's.
  int key_length = 0;    // Likewise.
  int head_dim = 0;
  int value_dim = 0;

  bool value_in_key = false;  // The value is a view of the key's first columns.

  RowTensor query, key, value;
  ScoreTensor mask;  // Bool, float32 or `dtype`; absent when `data` is null.

  float scale = 1.f;
  Window window;
  Dropout dropout;
  Ragged ragged;
  Pages pages;

  template <OptionKind kKind>
  using Field =
      Conditional<kKind == OptionKind::Positive, float,
                  Conditional<kKind == OptionKind::PerHead, const float*, const int32_t*>>;
  SDPA_EXT_OPTION_FIELDS

  // How many of the options that are on have this effect.
  int count(OptionEffect effect) const {
    int found = 0;
    for_each_option([&](auto option, auto value) { found += value && option.effect == effect; },
                    *this);
    return found;
  }
  bool changes_scores() const {
    return count(OptionEffect::Adds) + count(OptionEffect::Transforms) > 0;
  }

  SDPA_HOST_DEVICE int widest_dim() const { return greater(head_dim, value_dim); }
  SDPA_HOST_DEVICE int group_size() const { return heads / kv_heads; }
  SDPA_HOST_DEVICE bool has_mask() const { return mask.data != nullptr; }
  SDPA_HOST_DEVICE bool has_dropout() const { return dropout.probability > 0.f; }
  // Whether a softmax can take the maximum of unscaled scores, and fold the scale into its
  // exponent.
  SDPA_HOST_DEVICE bool scale_can_wait() const { return scale > 1e-20f && scale < 1e20f; }
  SDPA_HOST_DEVICE bool is_ragged() const { return ragged.query_offsets != nullptr; }
  SDPA_HOST_DEVICE bool is_paged() const { return pages.count > 0; }

  // The sizes of the tensors themselves, in which a ragged batch is one entry.
  SDPA_HOST_DEVICE int stored_batch() const { return is_ragged() ? 1 : batch; }
  SDPA_HOST_DEVICE int stored_keys() const { return is_ragged() ? ragged.total_keys : key_length; }
  int stored_queries() const { return is_ragged() ? ragged.total_queries : query_length; }

  // For what is kept for each tile of a tensor's `stored_rows`. A ragged sequence starts a new
  // tile, which wastes at most one for each sequence.
  int tiles_per_head(int stored_rows, int tile_rows) const {
    return is_ragged() ? stored_rows / tile_rows + batch : ceil_div(stored_rows, tile_rows);
  }
  // The first of a sequence, whose first row lies in tile `first` of a ragged tensor.
  SDPA_HOST_DEVICE int first_tile(int per_head, int head_count, int batch_index, int head,
                                  int first) const {
    return is_ragged() ? head * per_head + first + batch_index
                       : (batch_index * head_count + head) * per_head;
  }

  // Per-query results are dense: (batch, heads, queries), or (heads, total queries) when ragged.
  // `row` includes the sequence's `query_begin`.
  SDPA_HOST_DEVICE int64_t row_index(int batch_index, int head, int row) const {
    return is_ragged() ? int64_t{head} * ragged.total_queries + row
                       : (int64_t{batch_index} * heads + head) * query_length + row;
  }
  SDPA_HOST_DEVICE int64_t row_count() const {
    return is_ragged() ? int64_t{heads} * ragged.total_queries
                       : int64_t{batch} * heads * query_length;
  }
};

// A row's LSE in two parts, because one float loses log(keys) beside a mask of finfo.min:
// weight(j) = exp((score(j) - shift) - log_sum). `shift` is a score near the row's largest. A row
// that sees nothing has shift + log_sum = -inf. Any kernel's backward accepts any kernel's
// statistics, and also (lse, 0).
struct alignas(8) RowStatistics {
  float shift;
  float log_sum;
};

// Written whole by a forward kernel and read by a backward kernel, which is given no `lse`.
struct Outputs {
  RowTensor out;
  float* lse = nullptr;
  RowStatistics* statistics = nullptr;
};

// A backward kernel writes `query`, `key`, `value` and `mask` whole; they arrive uninitialised.
struct Gradients {
  RowTensor out;
  const float* lse = nullptr;  // Null stands for zeros.
  RowTensor query, key, value;
  // Wanted when `data` is not null. Dense in the mask's own shape and dtype, so summed over the
  // dims whose stride is 0 here.
  ScoreTensor mask;
};

}  // namespace sdpa_ext
