#include "device/problem/dropout.h"

#include <array>
#include <cmath>

#include "check.h"

using namespace sdpa_ext;

namespace {

constexpr int kSide = 1024;
// The statistical checks make some hundreds of comparisons between them, on fixed seeds.
constexpr double kDeviations = 5;

// A square of one plane's mask, as 0 or 1 less the expected share of kept scores.
struct Region {
  DropoutStream stream;
  float probability;
  int first_query = 0;
  int first_key = 0;

  double operator()(int query, int key) const {
    return dropout_keeps(stream.query_word(first_query + query), stream.key_word(first_key + key),
                         dropout_threshold(probability)) -
           (1.0 - probability);
  }
  double deviation() const { return std::sqrt(double{probability} * (1 - probability)); }
};

// The sum over a square, in standard deviations of a sum of independent terms of variance 1.
template <class Term>
double standard_score(Term term) {
  double sum = 0;
  for (int query = 0; query < kSide; ++query) {
    for (int key = 0; key < kSide; ++key) sum += term(query, key);
  }
  return std::abs(sum) / kSide;
}

double correlation_score(const Region& a, const Region& b) {
  return standard_score([&](int query, int key) { return a(query, key) * b(query, key); }) /
         (a.deviation() * b.deviation());
}

std::array<uint32_t, 4> words_of(const DropoutStream& stream) {
  return std::to_array(stream.words);
}

}  // namespace

// The published vectors of Philox4x32-10. The counter is (offset, head, batch).
TEST(philox_gives_the_known_answers) {
  using Words = std::array<uint32_t, 4>;
  CHECK((words_of(dropout_stream(0, 0, 0, 0)) ==
         Words{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  CHECK((words_of(dropout_stream(~uint64_t{0}, ~uint64_t{0}, -1, -1)) ==
         Words{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}));
  CHECK((words_of(dropout_stream(0x299f31d0a4093822, 0x85a308d3243f6a88, 0x03707344, 0x13198a2e)) ==
         Words{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}

TEST(the_threshold_is_within_2_to_the_minus_16_of_the_probability) {
  for (float probability : {0.f, 1e-6f, 0.1f, 0.5f, 0.9f, std::nextafter(1.f, 0.f), 1.f}) {
    CHECK(std::abs(dropout_threshold(probability) * 0x1p-32 - probability) < 0x1p-16, probability);
  }
}

TEST(zero_keeps_all_and_one_keeps_none) {
  const DropoutStream stream = dropout_stream(1, 2, 3, 4);
  CHECK(standard_score(Region{stream, 0.f}) == 0);
  CHECK(standard_score(Region{stream, 1.f}) == 0);
  CHECK(dropout_gain(0.f) == 1.f && dropout_gain(0.75f) == 4.f && dropout_gain(1.f) == 0.f);
}

TEST(the_rate_is_the_probability) {
  for (float probability : {0.001f, 0.1f, 0.5f, 0.9f}) {
    for (int head = 0; head < 8; ++head) {
      const Region region{dropout_stream(7, 0, 0, head), probability};
      const double score = standard_score(region) / region.deviation();
      CHECK(score < kDeviations, probability, head, score);
    }
  }
}

TEST(rows_and_columns_vary_as_independent_draws_do) {
  const Region region{dropout_stream(11, 4, 0, 0), 0.1f};
  for (bool by_row : {true, false}) {
    double chi_square = 0;
    for (int line = 0; line < kSide; ++line) {
      double sum = 0;
      for (int i = 0; i < kSide; ++i) sum += by_row ? region(line, i) : region(i, line);
      chi_square += std::pow(sum / region.deviation(), 2) / kSide;
    }
    CHECK(std::abs(chi_square - kSide) < kDeviations * std::sqrt(2. * kSide), by_row, chi_square);
  }
}

TEST(shifted_regions_are_independent) {
  const int shifts[] = {0, 1, 2, 64, 1 << 16, kMaxLength - kSide};
  for (float probability : {0.1f, 0.5f}) {
    const DropoutStream stream = dropout_stream(3, 8, 1, 2);
    for (int down : shifts) {
      for (int across : shifts) {
        if (down == 0 && across == 0) continue;
        const double score =
            correlation_score({stream, probability}, {stream, probability, down, across});
        CHECK(score < kDeviations, probability, down, across, score);
      }
    }
  }
}

// A score's word is a product of two, so a flaw would show first at the corners of rectangles, or
// between the mask and its transpose.
TEST(rectangles_and_the_transpose_are_independent) {
  for (float probability : {0.1f, 0.5f}) {
    const Region r{dropout_stream(5, 0, 0, 0), probability};
    const double variance = r.deviation() * r.deviation();
    const double corners = standard_score([&](int query, int key) {
      const int i = 2 * query, j = 2 * key;
      return r(i, j) * r(i + 1, j) * r(i, j + 1) * r(i + 1, j + 1) / (variance * variance);
    });
    CHECK(corners < kDeviations, probability, corners);
    const double mirrored =
        standard_score([&](int i, int j) { return r(i, kSide + j) * r(kSide + j, i) / variance; });
    CHECK(mirrored < kDeviations, probability, mirrored);
  }
}

TEST(seeds_offsets_batches_and_heads_are_independent) {
  const Region base{dropout_stream(42, 4, 0, 0), 0.5f};
  const uint64_t high = uint64_t{1} << 32;
  for (const DropoutStream& other :
       {dropout_stream(43, 4, 0, 0), dropout_stream(42 + high, 4, 0, 0),
        dropout_stream(42, 8, 0, 0), dropout_stream(42, 4 + high, 0, 0),
        dropout_stream(42, 4, 1, 0), dropout_stream(42, 4, 0, 1),
        dropout_stream(42, 4, 0, 1 << 16)}) {
    const double score = correlation_score(base, {other, 0.5f});
    CHECK(score < kDeviations, score);
  }
}

TEST(a_replay_draws_what_an_eager_call_would_at_its_place) {
  const int64_t seed = 42, offset = 400;
  const RandomState eager = draw_state({.seed = seed, .offset = offset + 8});
  const RandomState replayed =
      draw_state({.replay_seed = &seed, .offset = 8, .replay_offset = &offset});
  CHECK(replayed.seed == eager.seed && replayed.offset == eager.offset);
  CHECK(draw_state({.seed = seed, .offset = offset}).seed != eager.seed);
}

TEST(only_the_block_that_saves_a_drawn_state_writes_it) {
  int64_t words[2] = {-1, -1};
  const Dropout dropout{.random_state = words, .generator = {.seed = 42, .offset = 400}};
  const RandomState drawn = forward_state(dropout, /*saves=*/false);
  CHECK(words[0] == -1 && words[1] == -1);
  forward_state(dropout, /*saves=*/true);
  const RandomState read = forward_state({.random_state = words}, /*saves=*/false);
  CHECK(read.seed == drawn.seed && read.offset == drawn.offset);
}
