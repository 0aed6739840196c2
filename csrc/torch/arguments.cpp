#include "torch/arguments.h"

#include <cfloat>
#include <cmath>

#include "portable/attention.h"

#define REQUIRE(condition, ...) TORCH_CHECK(condition, "sdpa_ext: ", __VA_ARGS__)

namespace sdpa_ext {
namespace {

// Sizes that depend on data are taken to pass, and checked when the graph runs.
bool holds(const c10::SymBool& condition) { return condition.expect_true(__FILE__, __LINE__); }
bool equal(const c10::SymInt& a, const c10::SymInt& b) { return holds(a.sym_eq(b)); }

bool same_sizes(c10::SymIntArrayRef a, c10::SymIntArrayRef b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), equal);
}

bool broadcasts_to(c10::SymIntArrayRef sizes, c10::SymIntArrayRef target) {
  return sizes.size() <= target.size() && std::equal(sizes.rbegin(), sizes.rend(), target.rbegin(),
                                                     [](const auto& size, const auto& to) {
                                                       return is_one(size) || equal(size, to);
                                                     });
}

bool divides(const c10::SymInt& divisor, const c10::SymInt& size) {
  if (TORCH_GUARD_OR_FALSE(divisor.sym_eq(size))) return true;
  return holds(divisor.sym_gt(0)) && equal(size % divisor, 0);
}

bool is_index(const Tensor& tensor) {
  return tensor.scalar_type() == at::kInt || tensor.scalar_type() == at::kLong;
}

c10::SymInt heads_of(const Tensor& tensor, bool ragged) {
  return tensor.dim() < 3 ? c10::SymInt(1) : tensor.sym_size(ragged ? -2 : -3);
}

void check_placement(const char* name, const Tensor& tensor, const Tensor& query) {
  REQUIRE(tensor.layout() == at::kStrided && !tensor.is_nested(), name,
          " must be a strided tensor that is not nested, but its layout is ", tensor.layout());
  REQUIRE(tensor.device() == query.device(), name, " must be on the query's device, ",
          query.device(), ", but is on ", tensor.device());
}

void check_rank(const char* name, const Tensor& tensor, const Call& call) {
  if (call.is_paged() && &tensor != &call.query) {
    REQUIRE(tensor.dim() == 4 && holds(tensor.sym_size(0).sym_gt(0)) &&
                holds(tensor.sym_size(1).sym_gt(0)),
            name, " must have shape (pages, page size, heads, head dim) and room for a token, ",
            "but has ", tensor.sym_sizes());
  } else if (call.is_ragged()) {
    REQUIRE(tensor.dim() == 3, name, " must have shape (total length, heads, head dim), but has ",
            tensor.sym_sizes());
  }
  REQUIRE(tensor.dim() >= 2, name, " must have at least 2 dims, but has shape ",
          tensor.sym_sizes());
}

void check_rows(const char* name, const Tensor& tensor, const Call& call) {
  check_placement(name, tensor, call.query);
  REQUIRE(tensor.scalar_type() == call.query.scalar_type(), name, " must have the query's dtype, ",
          call.query.scalar_type(), ", but has ", tensor.scalar_type());
  check_rank(name, tensor, call);
}

// Broadcasts `leading` with the dims of a key or value, whose heads may also be grouped.
void join_leading(at::SymDimVector& leading, const char* name, const Tensor& tensor,
                  const Call& call) {
  const bool ragged = call.is_ragged();
  const size_t count = ragged ? 1 : tensor.dim() - 2;
  if (count == 0) return;
  if (count > leading.size()) leading.insert(leading.begin(), count - leading.size(), 1);

  const c10::SymInt heads = heads_of(tensor, ragged);
  if (is_one(leading.back())) {
    leading.back() = heads;
  } else if (!is_one(heads)) {
    const bool groups = !is_one(heads_of(call.query, ragged));
    REQUIRE(groups ? divides(heads, leading.back()) : equal(heads, leading.back()), name, " has ",
            heads, " heads, which must ", groups ? "divide the query's " : "be 1 or the key's ",
            leading.back());
  }
  for (size_t dim = 0; dim + 1 < count; ++dim) {
    const c10::SymInt size = tensor.sym_size(dim);
    c10::SymInt& joined = leading[leading.size() - count + dim];
    if (is_one(joined)) joined = size;
    REQUIRE(is_one(size) || equal(size, joined), "the batch dims of ", name,
            " must broadcast with the others', but the shapes are query ", call.query.sym_sizes(),
            ", key ", call.key.sym_sizes(), " and value ", call.value.sym_sizes());
  }
}

void check_mask(const Call& call, c10::SymIntArrayRef scores) {
  const Tensor& mask = call.mask;
  REQUIRE(!call.is_ragged(), "a ragged batch takes no attn_mask");
  check_placement("attn_mask", mask, call.query);
  const at::ScalarType dtype = mask.scalar_type();
  REQUIRE(dtype == at::kBool || dtype == at::kFloat || dtype == call.query.scalar_type(),
          "the dtype of attn_mask must be Bool, Float or the query's, ", call.query.scalar_type(),
          ", but is ", dtype);
  REQUIRE(broadcasts_to(mask.sym_sizes(), scores), "attn_mask must broadcast to the scores' shape ",
          scores, ", but has shape ", mask.sym_sizes());
}

void check_option(Option<OptionKind::Positive> option, double value, const Call&, const Shape&) {
  REQUIRE(value == 0 || (value >= FLT_MIN && value <= FLT_MAX), option.name,
          " must be positive and finite in float32, or 0 for none, but is ", value);
}

void check_option(Option<OptionKind::PerHead> option, const Tensor& tensor, const Call& call,
                  const Shape& shape) {
  if (!tensor.defined()) return;
  check_placement(option.name, tensor, call.query);
  REQUIRE(is_served(tensor.scalar_type()), option.name,
          " must have a floating-point dtype, but has ", tensor.scalar_type());
  REQUIRE(same_sizes(tensor.sym_sizes(), {shape.heads()}), option.name,
          " must have one value for each head, shape [", shape.heads(), "], but has shape ",
          tensor.sym_sizes());
}

void check_indices(const char* name, const Tensor& tensor, const Call& call) {
  check_placement(name, tensor, call.query);
  REQUIRE(is_index(tensor), name, " must have dtype int32 or int64, but has ",
          tensor.scalar_type());
}

void check_key_offsets(const Call& call) {
  REQUIRE(call.key_offsets.defined(), "cu_seq_k must be given with cu_seq_q");
  check_indices("cu_seq_k", call.key_offsets, call);
  REQUIRE(same_sizes(call.key_offsets.sym_sizes(), call.query_offsets.sym_sizes()),
          "cu_seq_k must have the shape of cu_seq_q, ", call.query_offsets.sym_sizes(),
          ", but has ", call.key_offsets.sym_sizes());
}

void check_pages(const Call& call) {
  const Tensor& table = call.block_table;
  REQUIRE(call.key_lengths.defined(), "block_table needs key_lengths");
  check_indices("block_table", table, call);
  REQUIRE(table.dim() == 2 && equal(table.sym_size(0), call.query_offsets.sym_size(0) - 1),
          "block_table must have shape (sequences, most pages), but has ", table.sym_sizes());
  REQUIRE(equal(call.value.sym_size(1), call.key.sym_size(1)),
          "value must have the key's page size, ", call.key.sym_size(1), ", but has ",
          call.value.sym_size(1));
}

void check_ragged(const Call& call) {
  check_indices("cu_seq_q", call.query_offsets, call);
  REQUIRE(call.query_offsets.dim() == 1 && holds(call.query_offsets.sym_size(0).sym_ge(1)),
          "cu_seq_q must have shape [sequences + 1], but has ", call.query_offsets.sym_sizes());
  call.is_paged() ? check_pages(call) : check_key_offsets(call);
  REQUIRE(holds(call.max_queries.sym_ge(0)), "max_q must be at least 0, but is ", call.max_queries);
  REQUIRE(holds(call.max_keys.sym_ge(0)), "max_k must be at least 0, but is ", call.max_keys);
}

void check_option(Option<OptionKind::PerSequence> option, const Tensor& tensor, const Call& call,
                  const Shape& shape) {
  if (!tensor.defined()) return;
  check_indices(option.name, tensor, call);
  at::SymDimVector batch(shape.batch());
  if (call.is_ragged()) batch = {call.query_offsets.sym_size(0) - 1};
  if (batch.empty()) batch = {1};
  REQUIRE(broadcasts_to(tensor.sym_sizes(), batch), option.name,
          " must have one value for each batch entry, shape ", c10::SymIntArrayRef(batch),
          ", but has shape ", tensor.sym_sizes());
}

void check_like(const char* name, const Tensor& tensor, c10::SymIntArrayRef sizes,
                at::ScalarType dtype, const Call& call) {
  check_placement(name, tensor, call.query);
  REQUIRE(tensor.scalar_type() == dtype && same_sizes(tensor.sym_sizes(), sizes), name, " must be ",
          dtype, " of shape ", sizes, ", but is ", tensor.scalar_type(), " of shape ",
          tensor.sym_sizes());
}

void check_random_state(const Call& call, const Tensor& random_state) {
  if (call.dropout_p == 0) return;
  check_like("random_state", random_state, {c10::SymInt(2)}, at::kLong, call);
}

void check_gradients(const Call& call, const Shape& shape, const auto& inputs) {
  const at::ScalarType dtype = call.query.scalar_type();
  check_like("grad_out", inputs.grad_out, shape.out(), dtype, call);
  if (inputs.grad_lse.defined()) {
    check_like("grad_lse", inputs.grad_lse, shape.lse(), accumulator_of(dtype), call);
  }
  REQUIRE(!inputs.mask_needs_grad || (call.mask.defined() && call.mask.is_floating_point()),
          "only a floating-point attn_mask has a gradient");
}

void check_offsets(const char* name, const Tensor& tensor, int64_t rows, const char* bound_name,
                   const c10::SymInt& bound) {
  const Tensor dense = tensor.to(at::kLong).contiguous();
  const c10::IntArrayRef offsets(dense.const_data_ptr<int64_t>(), dense.numel());
  for (size_t index = 0; index < offsets.size(); ++index) {
    const int64_t previous = index == 0 ? 0 : offsets[index - 1];
    REQUIRE(previous <= offsets[index] && offsets[index] <= rows, name,
            " must not decrease and must lie between 0 and the ", rows, " packed rows, but entry ",
            index, " is ", offsets[index]);
    REQUIRE(index == 0 || offsets[index] - previous <= bound.expect_int(), bound_name,
            " must be at least the longest sequence's length, but is ", bound, " and sequence ",
            index - 1, " has ", offsets[index] - previous);
  }
}

}  // namespace

at::SymDimVector Shape::leading_and(std::initializer_list<c10::SymInt> last) const {
  at::SymDimVector sizes = leading;
  sizes.append(last);
  return sizes;
}

at::SymDimVector Shape::out() const {
  return ragged ? at::SymDimVector{queries, heads(), value_dim} : leading_and({queries, value_dim});
}

bool is_served(at::ScalarType dtype) {
  return dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kFloat ||
         dtype == at::kDouble;
}

Shape check_call(const Call& call) {
  const Tensor& query = call.query;
  REQUIRE(is_served(query.scalar_type()),
          "the dtype of query must be float16, bfloat16, float32 or float64, but is ",
          query.scalar_type());
  check_rows("query", query, call);
  check_rows("key", call.key, call);
  check_rows("value", call.value, call);
  REQUIRE(call.dropout_p >= 0 && call.dropout_p <= 1, "dropout_p must be between 0 and 1, but is ",
          call.dropout_p);

  Shape shape;
  shape.ragged = call.is_ragged();
  const int row_dim = shape.ragged ? 0 : -2;
  shape.queries = query.sym_size(row_dim);
  shape.keys = call.key.sym_size(row_dim);
  shape.value_dim = call.value.sym_size(-1);
  REQUIRE(equal(call.key.sym_size(-1), query.sym_size(-1)), "key must have the query's head dim, ",
          query.sym_size(-1), ", but has ", call.key.sym_size(-1));
  REQUIRE(equal(call.value.sym_size(row_dim), shape.keys), "value must have the key's length, ",
          shape.keys, ", but has ", call.value.sym_size(row_dim));

  shape.leading = at::SymDimVector(query.sym_sizes().slice(shape.ragged, query.dim() - 2));
  join_leading(shape.leading, "key", call.key, call);
  // The mask is added before the value takes part, and so cannot use dims that only it has.
  if (call.mask.defined()) check_mask(call, shape.leading_and({shape.queries, shape.keys}));
  join_leading(shape.leading, "value", call.value, call);

  if (shape.ragged) check_ragged(call);
  if (call.is_paged()) shape.keys = call.block_table.sym_size(1) * call.key.sym_size(1);
  for_each_option([&](auto option, const auto& given) { check_option(option, given, call, shape); },
                  call);
  return shape;
}

void check_backward_inputs(const Call& call, const Shape& shape, const BackwardInputs& inputs) {
  const at::ScalarType dtype = call.query.scalar_type();
  check_like("out", inputs.out, shape.out(), dtype, call);
  check_like("statistics", inputs.statistics, shape.statistics(), accumulator_of(dtype), call);
  check_random_state(call, inputs.random_state);
  check_gradients(call, shape, inputs);
}

// A tangent may have another floating-point dtype than its primal, as PyTorch allows.
void check_jvp_inputs(const Call& call, const JvpInputs& inputs) {
  const auto check = [&](const char* name, const Tensor& tangent, const Tensor& primal) {
    if (!tangent.defined()) return;
    REQUIRE(primal.defined() && primal.is_floating_point() && tangent.is_floating_point(), name,
            " and its primal must both be floating-point tensors");
    check_like(name, tangent, primal.sym_sizes(), tangent.scalar_type(), call);
  };
  check("tangent_query", inputs.tangents.query, call.query);
  check("tangent_key", inputs.tangents.key, call.key);
  check("tangent_value", inputs.tangents.value, call.value);
  check("tangent_attn_mask", inputs.tangents.mask, call.mask);
  check("tangent_sinks", inputs.tangents.sinks, call.sinks);
  check_random_state(call, inputs.random_state);
}

void check_hvp_inputs(const Call& call, const Shape& shape, const HvpInputs& inputs) {
  check_jvp_inputs(call, inputs);
  check_gradients(call, shape, inputs);
}

void check_head_counts(const Call& call, bool enable_gqa) {
  check_rank("query", call.query, call);
  const c10::SymInt query_heads = heads_of(call.query, call.is_ragged());
  const auto check = [&](const char* name, const Tensor& tensor) {
    check_rank(name, tensor, call);
    const c10::SymInt heads = heads_of(tensor, call.is_ragged());
    if (enable_gqa) {
      REQUIRE(divides(heads, query_heads), name, " has ", heads,
              " heads, which must divide the query's ", query_heads, " when enable_gqa is True");
    } else {
      REQUIRE(is_one(heads) || is_one(query_heads) || equal(heads, query_heads), name, " has ",
              heads, " heads, which must be 1 or the query's ", query_heads,
              " unless enable_gqa is True");
    }
  };
  check("key", call.key);
  check("value", call.value);
}

void check_offsets_on_host(const Call& call) {
  if (!call.is_ragged() || !call.query.is_cpu()) return;
  check_offsets("cu_seq_q", call.query_offsets, call.query.size(0), "max_q", call.max_queries);
  if (call.is_paged()) return;
  check_offsets("cu_seq_k", call.key_offsets, call.key.size(0), "max_k", call.max_keys);
}

}  // namespace sdpa_ext
