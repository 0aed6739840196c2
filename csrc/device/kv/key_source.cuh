// A kernel's policy for where a sequence's keys and values are stored.
//
// `rows` names the keys from `first_key` on, and `stored` finds the first of some such rows in the
// key and value tensors.
#pragma once

#include "device/problem/sequence.h"
#include "device/ptx/cache_policy.cuh"

namespace sdpa_ext::kv {

// In one run of rows: those of a batch entry, or a stretch of a ragged batch.
struct ContiguousKeys {
  static constexpr bool kOneRun = true;

  SDPA_DEVICE static RowRange rows(const Sequence& sequence, int batch, int kv_head,
                                   int first_key) {
    return {batch, kv_head, sequence.key_begin + first_key, sequence.key_length - first_key};
  }
  SDPA_DEVICE static RowRange stored(const Problem&, const RowRange& rows) { return rows; }
};

// In pages, so that only the rest of the first key's page follows it. Whatever the table holds, and
// however far past the sequence's end the rows start, the page lies inside the cache.
struct PagedKeys : ContiguousKeys {
  static constexpr bool kOneRun = false;

  SDPA_DEVICE static RowRange stored(const Problem& problem, const RowRange& rows) {
    const Pages& pages = problem.pages;
    const int page = clamp(__ldg(entry_of(pages, rows)), 0, pages.count - 1);
    return {page, rows.head, rows.first % pages.size, rows.count};
  }

  // Makes a later `stored` of these rows faster.
  SDPA_DEVICE static void prefetch(const Problem& problem, const RowRange& rows) {
    if (problem.is_paged()) ptx::prefetch_to_l1(entry_of(problem.pages, rows));
  }

 private:
  SDPA_DEVICE static const int32_t* entry_of(const Pages& pages, const RowRange& rows) {
    return pages.table + int64_t{rows.batch} * pages.width +
           lesser(rows.first / pages.size, pages.width - 1);
  }
};

// In either, for a kernel whose loads have a warp of their own and time to branch.
struct AnyKeys : PagedKeys {
  SDPA_DEVICE static RowRange stored(const Problem& problem, const RowRange& rows) {
    return problem.is_paged() ? PagedKeys::stored(problem, rows) : rows;
  }
};

}  // namespace sdpa_ext::kv
