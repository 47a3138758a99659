// AES-128 under one public key, as the hash H(x) = AES(x) ^ x that grows a key's tree.
// This file is portable, and also compiles for a GPU. Its table look-ups are not constant-time.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define TLLM_ANYWHERE __host__ __device__
#else
#define TLLM_ANYWHERE
#endif

namespace tllm {

using Word = std::uint64_t;

struct Block {
  Word low, high;
};

TLLM_ANYWHERE inline Block operator^(Block a, Block b) { return {a.low ^ b.low, a.high ^ b.high}; }

struct AesTables {
  std::uint32_t mix[256];  // SubBytes and MixColumns of a column's first byte
  std::uint32_t round_keys[11][4];

  TLLM_ANYWHERE constexpr std::uint32_t substitute(std::uint32_t byte) const {
    return mix[byte & 255] >> 8 & 255;
  }
};

constexpr std::uint32_t times_two(std::uint32_t x) { return (x << 1 ^ (x >> 7) * 0x1b) & 255; }

TLLM_ANYWHERE constexpr std::uint32_t rotate(std::uint32_t x, int bits) {
  return x << bits | x >> (32 - bits);
}

// FIPS 197, for the key 00 01 ... 0f.
constexpr AesTables make_aes_tables() {
  std::uint32_t powers[255] = {1}, inverse[256] = {};
  for (int i = 1; i < 255; ++i) powers[i] = powers[i - 1] ^ times_two(powers[i - 1]);
  for (int i = 0; i < 255; ++i) inverse[powers[i]] = powers[(255 - i) % 255];
  AesTables tables{};
  for (int i = 0; i < 256; ++i) {
    const std::uint32_t x = inverse[i], spread = x ^ x << 1 ^ x << 2 ^ x << 3 ^ x << 4;
    const std::uint32_t s = ((spread ^ spread >> 8) & 255) ^ 0x63, doubled = times_two(s);
    tables.mix[i] = doubled | s << 8 | s << 16 | (doubled ^ s) << 24;
  }
  for (int i = 0; i < 4; ++i) tables.round_keys[0][i] = 0x03020100u + 0x04040404u * i;
  std::uint32_t constant = 1;
  for (int round = 1; round <= 10; ++round, constant = times_two(constant)) {
    const std::uint32_t* before = tables.round_keys[round - 1];
    std::uint32_t word = constant;
    for (int i = 0; i < 4; ++i) word ^= tables.substitute(rotate(before[3], 24) >> 8 * i) << 8 * i;
    for (int i = 0; i < 4; ++i) tables.round_keys[round][i] = word ^= before[i];
  }
  return tables;
}

struct PortableHash {
  const AesTables* tables;

  TLLM_ANYWHERE void operator()(Block* blocks, int count) const {
    for (int i = 0; i < count; ++i) blocks[i] = blocks[i] ^ encrypt(blocks[i]);
  }

  TLLM_ANYWHERE Block encrypt(Block block) const {
    std::uint32_t state[4], next[4];
    for (int c = 0; c < 4; ++c) {
      const Word half = c < 2 ? block.low : block.high;
      state[c] = std::uint32_t(half >> 32 * (c & 1)) ^ tables->round_keys[0][c];
    }
    for (int round = 1; round <= 10; ++round) {
      for (int c = 0; c < 4; ++c) {
        next[c] = tables->round_keys[round][c];
        for (int row = 0; row < 4; ++row) {
          const std::uint32_t byte = state[(c + row) & 3] >> 8 * row & 255;
          const std::uint32_t column = round < 10 ? tables->mix[byte] : tables->substitute(byte);
          next[c] ^= row ? rotate(column, 8 * row) : column;
        }
      }
      for (int c = 0; c < 4; ++c) state[c] = next[c];
    }
    return {state[0] | Word(state[1]) << 32, state[2] | Word(state[3]) << 32};
  }
};

}  // namespace tllm
