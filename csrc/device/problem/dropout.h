// The dropout mask, as a pure function of the random state and a score's position.
//
// Philox turns (seed, offset, batch, head) into a stream. The stream hashes each query and each
// key to an odd word, and a score's random word is the product of the two. Multiplying by an odd
// word permutes the odd words, so along any row or column the words are as uniform and
// independent as the hash. A score costs one multiplication in whichever layout a kernel holds it.
#pragma once

#include "device/problem/problem.h"

namespace sdpa_ext {

struct DropoutStream {
  uint32_t words[4];

  SDPA_HOST_DEVICE uint32_t query_word(int query) const { return hash(query, words[0], words[1]); }
  SDPA_HOST_DEVICE uint32_t key_word(int key) const { return hash(key, words[2], words[3]); }

 private:
  SDPA_HOST_DEVICE static uint32_t hash(int position, uint32_t first, uint32_t second) {
    uint32_t x = (static_cast<uint32_t>(position) + first) * 0x9E3779B1u;
    x = (x ^ (x >> 16) ^ second) * 0x85EBCA6Bu;
    x = (x ^ (x >> 13)) * 0xC2B2AE35u;
    return (x ^ (x >> 16)) | 1u;
  }
};

// Philox4x32-10 (Salmon et al., 2011), keyed by the seed.
SDPA_HOST_DEVICE DropoutStream dropout_stream(uint64_t seed, uint64_t offset, int batch, int head) {
  uint32_t key_low = static_cast<uint32_t>(seed);
  uint32_t key_high = static_cast<uint32_t>(seed >> 32);
  DropoutStream counter{{static_cast<uint32_t>(offset), static_cast<uint32_t>(offset >> 32),
                         static_cast<uint32_t>(head), static_cast<uint32_t>(batch)}};
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53u} * counter.words[0];
    const uint64_t second = uint64_t{0xCD9E8D57u} * counter.words[2];
    counter = {{static_cast<uint32_t>(second >> 32) ^ counter.words[1] ^ key_low,
                static_cast<uint32_t>(second),
                static_cast<uint32_t>(first >> 32) ^ counter.words[3] ^ key_high,
                static_cast<uint32_t>(first)}};
    key_low += 0x9E3779B9u;
    key_high += 0xBB67AE85u;
  }
  return counter;
}

struct RandomState {
  int64_t seed, offset;

  SDPA_HOST_DEVICE DropoutStream stream(const Dropout& dropout, int batch, int head) const {
    return dropout_stream(seed, offset, dropout.first_batch + batch, head);
  }
};

SDPA_HOST_DEVICE RandomState saved_state(const Dropout& dropout) {
  return {dropout.random_state[0], dropout.random_state[1]};
}

// What `torch.randint(INT64_MAX, (2,))` would draw. Each word has a subsequence of its own.
SDPA_HOST_DEVICE RandomState draw_state(const GeneratorPlace& place) {
  const bool replays = place.replay_offset != nullptr;
  const uint64_t seed = replays ? *place.replay_seed : place.seed;
  const uint64_t offset = place.offset + (replays ? *place.replay_offset : 0);
  const auto word = [&](int index) -> int64_t {
    const DropoutStream drawn = dropout_stream(seed, offset / place.kWordsTaken, 0, index);
    return (uint64_t{drawn.words[0]} << 32 | drawn.words[1]) % (~uint64_t{0} >> 1);
  };
  return {word(0), word(1)};
}

// Every block of a forward draws the same state, so that none waits for the one that `saves` it.
// That takes about as long as a load from memory, so a block starts its loads first.
SDPA_HOST_DEVICE RandomState forward_state(const Dropout& dropout, bool saves) {
  if (!dropout.draws()) return saved_state(dropout);
  const RandomState state = draw_state(dropout.generator);
  if (saves) dropout.random_state[0] = state.seed, dropout.random_state[1] = state.offset;
  return state;
}

SDPA_HOST_DEVICE DropoutStream dropout_stream(const Dropout& dropout, int batch, int head) {
  return saved_state(dropout).stream(dropout, batch, head);
}

SDPA_HOST_DEVICE uint32_t dropout_threshold(float probability) {
  return probability >= 1.f ? 0xFFFFFFFFu : static_cast<uint32_t>(probability * 4294967296.f);
}

SDPA_HOST_DEVICE bool dropout_keeps(uint32_t query_word, uint32_t key_word, uint32_t threshold) {
  return query_word * key_word > threshold;
}

// What the kept weights are multiplied by.
SDPA_HOST_DEVICE float dropout_gain(float probability) {
  return probability >= 1.f ? 0.f : 1.f / (1.f - probability);
}

}  // namespace sdpa_ext
