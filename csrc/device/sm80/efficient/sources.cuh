// Where a block's operands lie in global memory. Every warp starts a tile's copies right after a
// barrier, while the tensor cores idle, so all that can be worked out once is.
#pragma once

#include "device/kv/variants.cuh"
#include "device/ptx/hints.cuh"
#include "device/sm80/efficient/arguments.h"
#include "device/sm80/shared_tile.cuh"

namespace sdpa_ext::efficient {

using namespace sm80;

template <class Shape>
class Sources {
 public:
  SDPA_DEVICE Sources(const Arguments& arguments, const Work& work)
      : arguments_(arguments), sequence_(work.sequence) {
    const Problem& problem = arguments.problem;
    const auto start = [&](const RowTensor& tensor, const RowRange& rows) {
      return ptx::kept(
          reinterpret_cast<const char*>(tensor.row<Element>(rows.batch, rows.head, rows.first)));
    };
    const int kv_head = Shape::kTransposed ? work.head : work.head / problem.group_size();
    keys_ = Keys::rows(sequence_, work.batch, kv_head, 0);
    const RowRange queries{work.batch, 0, sequence_.query_begin, sequence_.query_length};
    key_ = start(problem.key, keys_);
    value_ = start(problem.value, keys_);
    query_ = start(problem.query, queries);
    if constexpr (Shape::kBackward) {
      grad_out_ = start(arguments.gradients.out, queries);
      lse_delta_ =
          ptx::kept(arguments.lse_delta + problem.row_index(work.batch, 0, sequence_.query_begin));
    }
  }

  template <class Tile>
  SDPA_DEVICE void fetch_keys(const Tile& key, const Tile& value, int first) const {
    const Problem& problem = arguments_.problem;
    key.fetch(key_rows(key_, problem.key, problem.head_dim), first);
    value.fetch(key_rows(value_, problem.value, problem.value_dim), first);
    ptx::commit_copies();
  }

  template <class Tile>
  SDPA_DEVICE void fetch_key(const Tile& key, int first) const {
    key.fetch(key_rows(key_, arguments_.problem.key, arguments_.problem.head_dim), first);
    ptx::commit_copies();
  }

  // A query past the end has zeros for its LSE and delta and its grad_out, so it adds to no
  // gradient.
  template <int kCount, class Tile>
  SDPA_DEVICE void fetch_queries(const Tile& query, const Tile& grad_out, LseAndDelta* lse_delta,
                                 uint32_t head, int first) const {
    const Problem& problem = arguments_.problem;
    const int length = sequence_.query_length;
    query.fetch(rows(query_, problem.query, head, length, problem.head_dim), first);
    if constexpr (Shape::kBackward) {
      static_assert(kCount <= Shape::kThreads);
      grad_out.fetch(rows(grad_out_, arguments_.gradients.out, head, length, problem.value_dim),
                     first);
      if (threadIdx.x < kCount) {
        const uint32_t own = first + threadIdx.x;
        const uint32_t head_rows = problem.row_index(0, 1, 0);
        ptx::copy_async_or_zero(ptx::shared_address(lse_delta + threadIdx.x),
                                lse_delta_ + (uint64_t{head} * head_rows + own), own < length);
      }
    }
    ptx::commit_copies();
  }

 private:
  using Element = typename Shape::Element;
  using Keys = typename Shape::Variant::Keys;

  SDPA_DEVICE auto key_rows(const char* start, const RowTensor& tensor, int dim) const {
    if constexpr (Keys::kOneRun) {
      return rows(start, tensor, 0, sequence_.key_length, dim);
    } else {
      return stored_rows<Keys, Element>(arguments_.problem, tensor, keys_, dim);
    }
  }

  SDPA_DEVICE static GlobalRows rows(const char* start, const RowTensor& tensor, uint32_t head,
                                     int length, int dim) {
    constexpr int64_t kBytes = sizeof(Element);
    return {start + head * (tensor.head_stride * kBytes), tensor.row_stride * kBytes, length, dim};
  }

  const Arguments& arguments_;
  const Sequence& sequence_;
  RowRange keys_;
  // The sequence's first rows: in the block's KV head, and in query head 0.
  const char* key_;
  const char* value_;
  const char* query_;
  const char* grad_out_;
  const LseAndDelta* lse_delta_;
};

}  // namespace sdpa_ext::efficient
