// Hands dS from the pass for dK and dV to the one for dQ, through memory. That pass is left with
// one product of its three, and with no resident rows and no values to load.
#pragma once

#include "device/sm80/efficient/weights.cuh"
#include "device/tile/score_tensor.cuh"

namespace sdpa_ext::efficient {

// Calls visit(score, entry) on a warp's scores that exist, and on their places in a float tensor.
template <class Shape, class Visitor>
SDPA_DEVICE void for_each_entry(const ScoreTensor& tensor, Scores<Shape>& scores,
                                const Site<Shape>& site, Visitor visit) {
  site.for_each_strip([&](int strip) {
    tile::for_each_in(tensor, scores[strip], site.place(strip), site.work.sequence, site.work.batch,
                      site.step.head, [&](float& x, int64_t at) {
                        visit(x, static_cast<float*>(tensor.data)[at]);
                      });
  });
}

template <class Shape>
SDPA_DEVICE void store_grad_scores(Scores<Shape>& grad_scores, const Site<Shape>& site) {
  const ScoreTensor& stored = site.arguments.stored_scores;
  if (stored.data == nullptr || site.warp.slice() != 0) return;
  for_each_entry(stored, grad_scores, site, [](float x, float& entry) { entry = x; });
}

// Calls visit(site, dS, key) on each tile that the warp sees. Keys take the two tiles of one stage
// in turn, so that a tile costs one barrier.
template <class Shape, class Visitor>
SDPA_DEVICE void for_each_stored_tile(const Arguments& arguments, const typename Shape::User& user,
                                      const Work& work, Warp<Shape> warp, Visitor visit) {
  const Sources<Shape> sources(arguments, work);
  const Stage<Shape> stage{0};
  Scores<Shape> arriving, grad_scores;
  const auto fetch = [&](Step step, int turn) {
    if (!step.is(Step::kExists)) return;
    sources.fetch_key(stage.tile(turn), step.first_column());
    for (auto& strip : arriving) strip.fill(0.f);
    for_each_entry(arguments.stored_scores, arriving,
                   Site<Shape>{arguments, user, work, warp, step},
                   [](float& x, float entry) { x = entry; });
  };

  Walk<Shape> walk(arguments, work, warp);
  Step step = walk.next();
  fetch(step, 0);
  for (int turn = 0; step.is(Step::kExists); turn ^= 1) {
    const StreamedTile<Shape> key = stage.tile(turn);
    ptx::wait_for_copies<0>();
    key.prepare();
    __syncthreads();
    Site<Shape>::for_each_strip([&](int strip) { grad_scores[strip] = arriving[strip]; });
    const Step following = walk.next();
    fetch(following, turn ^ 1);
    if (step.is(Step::kSeen))
      visit(Site<Shape>{arguments, user, work, warp, step}, grad_scores, key);
    step = following;
  }
}

}  // namespace sdpa_ext::efficient
