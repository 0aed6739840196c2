#include "torch/record.h"

#include <ATen/NestedTensorImpl.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <algorithm>
#include <mutex>
#include <sstream>

#include "torch/execute.h"
#include "torch/routes/routes.h"

namespace sdpa_ext {
namespace {

// Past this many shapes, as in decoding, a kind of call has one row with a range for each size.
constexpr int kMostShapes = 8;

std::mutex mutex;
std::vector<Recording*> recordings;
Route* stock_kernel_watch = nullptr;
thread_local bool unrecorded = false;

int64_t size_of_dim(const Tensor& tensor, int64_t dim) {
  if (tensor.dim() < std::max(-dim, dim + 1)) return 1;
  if (const auto* nested = at::native::get_nested_tensor_impl_or_null(tensor);
      nested != nullptr && tensor.layout() == at::kStrided) {
    return nested->opt_size(dim).value_or(-1);
  }
  return tensor.sym_size(dim).maybe_as_int().value_or(-1);
}

std::vector<int64_t> sizes_of(const Call& call) {
  std::vector<int64_t> sizes;
  for (int64_t dim = 0; dim < call.query.dim(); ++dim)
    sizes.push_back(size_of_dim(call.query, dim));
  sizes.push_back(call.is_paged() ? -1 : size_of_dim(call.key, call.is_ragged() ? 0 : -2));
  return sizes;
}

std::string options_of(const Call& call, std::string_view entry) {
  std::ostringstream text;
  const auto dtype = [](const Tensor& tensor) {
    return c10::getDtypeNames(tensor.scalar_type()).first;
  };
  const auto add = [&](bool present, const auto&... parts) {
    if (present) ((text << ", ") << ... << parts);
  };
  const auto differs = [&](const Tensor& tensor, int dim) {
    return size_of_dim(tensor, dim) != size_of_dim(call.query, dim);
  };
  const int head_axis = call.is_ragged() ? -2 : -3;
  const Window& window = call.window;

  text << dtype(call.query) << " on " << call.query.device();
  add(!entry.empty(), entry);
  add(call.mod != nullptr, "flex_attention");
  add(call.is_ragged(), call.is_paged() ? "paged" : "packed");
  add(differs(call.key, head_axis), size_of_dim(call.key, head_axis), " KV heads");
  add(differs(call.value, -1), "value dim ", size_of_dim(call.value, -1));
  add(window.left < 0 && window.right == 0, "causal");
  add(window.left >= 0 || window.right > 0, "window (", window.left, ", ", window.right, ")");
  add(window.lower_right && (window.left >= 0 || window.right >= 0), "lower right");
  if (call.mask.defined()) add(true, dtype(call.mask), " mask");
  add(call.dropout_p > 0, "dropout ", call.dropout_p);
  for_each_option(
      [&](auto option, const auto& given) {
        if constexpr (option.kIsTensor) {
          add(given.defined(), option.name);
        } else {
          add(given > 0, option.name, " ", given);
        }
      },
      call);
  return text.str();
}

void record(const Call& call, CallKind kind) {
  const std::vector<int64_t> sizes = sizes_of(call);
  Recording::add_to_all({std::move(kind), sizes, sizes, is_tracing() ? 0 : 1});
}

void absorb(RecordedCalls& row, const RecordedCalls& other) {
  for (size_t dim = 0; dim < row.least.size(); ++dim) {
    row.least[dim] = std::min(row.least[dim], other.least[dim]);
    row.most[dim] = std::max(row.most[dim], other.most[dim]);
  }
  row.count += other.count;
}

}  // namespace

Recording::Recording() {
  const std::lock_guard lock(mutex);
  if (recordings.empty()) stock_kernel_watch = watch_stock_kernels().release();
  recordings.push_back(this);
  active_ = true;
}

void Recording::stop() {
  const std::lock_guard lock(mutex);
  std::erase(recordings, this);
  active_ = !recordings.empty();
  if (recordings.empty()) delete std::exchange(stock_kernel_watch, nullptr);
}

std::vector<RecordedCalls> Recording::rows() const {
  const std::lock_guard lock(mutex);
  return rows_;
}

void Recording::add_to_all(const RecordedCalls& calls) {
  const std::lock_guard lock(mutex);
  for (Recording* recording : recordings) recording->add(calls);
}

void Recording::add(const RecordedCalls& calls) {
  const auto is_alike = [&](const RecordedCalls& row) {
    return row.kind == calls.kind && row.least.size() == calls.least.size();
  };
  int shapes = 0;
  for (RecordedCalls& row : rows_) {
    if (!is_alike(row)) continue;
    if (row.least == calls.least || row.least != row.most) return absorb(row, calls);
    ++shapes;
  }
  rows_.push_back(calls);
  if (shapes < kMostShapes) return;
  const auto first = std::find_if(rows_.begin(), rows_.end(), is_alike);
  for (auto row = first + 1; row != rows_.end(); ++row) {
    if (is_alike(*row)) absorb(*first, *row);
  }
  rows_.erase(std::remove_if(first + 1, rows_.end(), is_alike), rows_.end());
}

bool is_tracing() {
  using namespace c10::impl;
  return TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::FAKE).has_value();
}

void record_served(const Call& call) {
  CopyLog copies;
  const Selection selection = explain_forward(call, copies);
  record_served(call, selection, copies);
}

void record_served(const Call& call, const Selection& selection, const CopyLog& copies) {
  record(call, {options_of(call, {}), name_of(selection.kernel), selection.reason, copies});
}

void record_kept(const Call& call, std::string_view reason, std::string_view entry) {
  if (!unrecorded) record(call, {options_of(call, entry), {}, std::string(reason), {}});
}

Unrecorded::Unrecorded() : was_unrecorded_(std::exchange(unrecorded, true)) {}
Unrecorded::~Unrecorded() { unrecorded = was_unrecorded_; }

}  // namespace sdpa_ext
