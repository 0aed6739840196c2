// The schemas of torch.ops.sdpa_ext. Saved programs name these ops, so all but `_explain` and
// `_paged_attention`, which export never emits, can only gain options.
#include <torch/library.h>

#include <string>

#include "torch/options.h"

namespace sdpa_ext {
namespace {

const std::string kOptions =
    "float dropout_p=0.0, bool is_causal=False, *, float? scale=None, bool enable_gqa=False, "
    "str alignment=\"upper_left\", int[2] window_size=[-1, -1]" +
    option_schemas_from(0);
const std::string kDeterministic = ", bool deterministic=False";
const std::string kOptionsAndBackend = kOptions + ", str backend=\"auto\"" + kDeterministic;

// What every public entry reduces to. Causality is window_right == 0, grouped heads are always
// allowed, a softcap of 0 is none, and `family` is the name of a Family. The batch is ragged when
// cu_seq_q is given; otherwise max_q and max_k are 0.
const std::string kCall =
    "Tensor query, Tensor key, Tensor value, Tensor? attn_mask, Tensor? alibi_slopes, "
    "Tensor? sinks, Tensor? key_lengths, Tensor? cu_seq_q, Tensor? cu_seq_k, SymInt max_q, "
    "SymInt max_k, float dropout_p, float? scale, float softcap, int window_left, "
    "int window_right, bool lower_right, str family";

const std::string kTangents =
    ", Tensor random_state, Tensor? tangent_query, Tensor? tangent_key, Tensor? tangent_value, "
    "Tensor? tangent_attn_mask, Tensor? tangent_sinks";

}  // namespace

TORCH_LIBRARY(sdpa_ext, library) {
  const auto define = [&](const std::string& schema, const std::vector<at::Tag>& tags) {
    library.def(schema.c_str(), tags);
  };
  const std::vector<at::Tag> random = {at::Tag::pt2_compliant_tag,
                                       at::Tag::nondeterministic_seeded};

  for (const std::string name : {"flash_attention", "efficient_attention"}) {
    define(name + "(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, " + kOptions +
               kDeterministic + ") -> (Tensor out, Tensor lse)",
           random);
  }
  define(
      "varlen_attention(Tensor query, Tensor key, Tensor value, Tensor cu_seq_q, Tensor cu_seq_k, "
      "SymInt max_q, SymInt max_k, " +
          kOptionsAndBackend + ") -> (Tensor out, Tensor lse)",
      random);

  // varlen_attention on a paged cache, for inference. It checks no entry of the table.
  define(
      "_paged_attention(Tensor query, Tensor key, Tensor value, Tensor cu_seq_q, "
      "Tensor block_table, SymInt max_q, SymInt max_k, " +
          kOptionsAndBackend + ") -> (Tensor out, Tensor lse)",
      random);

  const std::string later_options = option_schemas_from(kPlacedOptions);
  // `statistics` is lse's shape by 2, a RowStatistics for each row. `random_state` holds two int64
  // with dropout and none without.
  define("_forward(" + kCall + later_options +
             ") -> (Tensor out, Tensor lse, Tensor statistics, Tensor random_state)",
         random);
  // `grad_attn_mask` has shape (0) unless `mask_needs_grad`.
  define("_backward(" + kCall +
             ", Tensor out, Tensor statistics, Tensor random_state, Tensor grad_out, "
             "Tensor? grad_lse, bool mask_needs_grad" +
             later_options +
             ") -> (Tensor grad_query, Tensor grad_key, Tensor grad_value, Tensor grad_attn_mask)",
         {at::Tag::pt2_compliant_tag});
  // The caller draws `random_state`, so that a vmap over tangents shares one dropout mask.
  define("_jvp(" + kCall + kTangents + later_options +
             ") -> (Tensor out, Tensor lse, Tensor statistics, Tensor tangent_out, "
             "Tensor tangent_lse)",
         {at::Tag::pt2_compliant_tag});
  // `grad_attn_mask` is as above, and `grad_sinks` has shape (0) without sinks.
  define("_hvp(" + kCall + kTangents + ", Tensor grad_out, Tensor? grad_lse, bool mask_needs_grad" +
             later_options +
             ") -> (Tensor grad_query, Tensor grad_key, Tensor grad_value, Tensor grad_attn_mask, "
             "Tensor grad_sinks, Tensor tangent_out, Tensor tangent_lse)",
         {at::Tag::pt2_compliant_tag});

  define("_explain(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, " +
             kOptionsAndBackend + ") -> (str kernel, str reason, str[] copies, str kept_because)",
         {});
}

}  // namespace sdpa_ext
