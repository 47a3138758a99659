// The ring product on a CPU, as tiles of dot products. Each `Lanes` is one instruction set.
#pragma once

#include <algorithm>

#include "operators.h"
#include "processor.h"

namespace tllm {

// A tile's body is a macro, because GCC will not inline across different target attributes.
#define TLLM_TILE(ATTRIBUTE)                                                                      \
  template <int Rows, int Columns>                                                                \
  ATTRIBUTE static void tile(const Word* left, const Word* right, Word* out, Size inner,          \
                             Size stride) {                                                       \
    Sum sums[Rows][Columns] = {};                                                                 \
    const Size whole = inner - inner % kWidth;                                                    \
    for (Size k = 0; k < whole; k += kWidth) {                                                    \
      decltype(load(left)) rows[Rows];                                                            \
      _Pragma("GCC unroll 8") for (int r = 0; r < Rows; ++r) rows[r] = load(left + r * inner + k);\
      _Pragma("GCC unroll 8") for (int c = 0; c < Columns; ++c) {                                 \
        const auto column = load(right + c * inner + k);                                          \
        _Pragma("GCC unroll 8") for (int r = 0; r < Rows; ++r) add(sums[r][c], rows[r], column);  \
      }                                                                                           \
    }                                                                                             \
    _Pragma("GCC unroll 8") for (int r = 0; r < Rows; ++r)                                        \
      _Pragma("GCC unroll 8") for (int c = 0; c < Columns; ++c) {                                 \
        Word sum = total(sums[r][c]);                                                             \
        for (Size k = whole; k < inner; ++k) sum += left[r * inner + k] * right[c * inner + k];   \
        out[r * stride + c] = sum;                                                                \
      }                                                                                           \
  }

struct PortableLanes {
  using Sum = Word;
  static constexpr int kWidth = 1, kRows = 2, kColumns = 4;
  static Word load(const Word* from) { return *from; }
  static void add(Sum& sum, Word x, Word y) { sum += x * y; }
  static Word total(Sum sum) { return sum; }
  TLLM_TILE()
};

#if TLLM_X86
// AVX2 has no 64-bit multiply. The low halves give a full product. The two cross terms matter only
// modulo 2^32, so they are summed in 32-bit lanes and shifted up once, at the end.
struct Avx2Lanes {
  struct Sum {
    __m256i low, cross;
  };
  static constexpr int kWidth = 4, kRows = 2, kColumns = 2;
  TLLM_AVX2 static __m256i load(const Word* from) {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  }
  TLLM_AVX2 static void add(Sum& sum, __m256i x, __m256i y) {
    sum.low = _mm256_add_epi64(sum.low, _mm256_mul_epu32(x, y));
    sum.cross = _mm256_add_epi32(sum.cross, _mm256_mullo_epi32(x, _mm256_shuffle_epi32(y, 0xb1)));
  }
  TLLM_AVX2 static Word total(Sum sum) {
    const __m256i cross = _mm256_add_epi64(sum.cross, _mm256_srli_epi64(sum.cross, 32));
    const __m256i lanes = _mm256_add_epi64(sum.low, _mm256_slli_epi64(cross, 32));
    return Word(lanes[0]) + Word(lanes[1]) + Word(lanes[2]) + Word(lanes[3]);
  }
  TLLM_TILE(TLLM_AVX2)
};

struct Avx512Lanes {
  using Sum = __m512i;
  static constexpr int kWidth = 8, kRows = 4, kColumns = 4;
  TLLM_AVX512 static __m512i load(const Word* from) {
    __m512i lanes = _mm512_loadu_si512(from);
    asm("" : "+v"(lanes));  // keeps it in a register; GCC would read it again for each product
    return lanes;
  }
  TLLM_AVX512 static void add(Sum& sum, __m512i x, __m512i y) {
    sum = _mm512_add_epi64(sum, _mm512_mullo_epi64(x, y));
  }
  TLLM_AVX512 static Word total(Sum lanes) {
    Word sum = 0;
    for (int i = 0; i < kWidth; ++i) sum += Word(lanes[i]);
    return sum;
  }
  TLLM_TILE(TLLM_AVX512)
};
#endif

template <class Lanes, int Columns>
void down_columns(const Product& p, Size batch, Size column, Size row, Size end) {
  const Word* left = p.left + batch * p.rows * p.inner;
  const Word* right = p.right + (batch * p.columns + column) * p.inner;
  Word* out = p.out + batch * p.rows * p.columns + column;
  for (; row + Lanes::kRows <= end; row += Lanes::kRows)
    Lanes::template tile<Lanes::kRows, Columns>(left + row * p.inner, right, out + row * p.columns,
                                                p.inner, p.columns);
  for (; row < end; ++row)
    Lanes::template tile<1, Columns>(left + row * p.inner, right, out + row * p.columns, p.inner,
                                     p.columns);
}

template <class Lanes>
void multiply(const Product& p) {
  constexpr Size kStrip = 32, kCachedWords = 1 << 15, kWorkOfAThread = 1 << 17;
  const Size strips = (p.columns + kStrip - 1) / kStrip;
  const Size band = std::max<Size>(kCachedWords / (p.inner + 1) / 4 * 4, 4);  // of rows
  const Size grain = kWorkOfAThread / (p.rows * p.inner * kStrip + 1) + 1;
  torch::stable::parallel_for(0, p.batches * strips, grain, [&](Size begin, Size end) {
    for (Size item = begin; item < end; ++item) {
      const Size batch = item / strips, first = item % strips * kStrip;
      const Size last = std::min(first + kStrip, p.columns);
      for (Size row = 0; row < p.rows; row += band) {
        const Size stop = std::min(row + band, p.rows);
        Size column = first;
        for (; column + Lanes::kColumns <= last; column += Lanes::kColumns)
          down_columns<Lanes, Lanes::kColumns>(p, batch, column, row, stop);
        for (; column < last; ++column) down_columns<Lanes, 1>(p, batch, column, row, stop);
      }
    }
  });
}

}  // namespace tllm
