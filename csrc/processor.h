// What this processor can do, found at run time, and the hash on its AES instructions.
#pragma once

#include "aes.h"

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define TLLM_X86 1
#define TLLM_AVX2 __attribute__((target("avx2,aes")))
#define TLLM_AVX512 __attribute__((target("avx2,aes,avx512f,avx512dq,vaes")))
#else
#define TLLM_X86 0
#endif

namespace tllm {

enum Path { kPortable, kAvx2, kAvx512 };

inline constexpr AesTables kAesTables = make_aes_tables();

inline Path best_path() {
#if TLLM_X86
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("aes")) return kPortable;
  return __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("vaes") ? kAvx512 : kAvx2;
#else
  return kPortable;
#endif
}

#if TLLM_X86
struct AesNiHash {
  TLLM_AVX2 static __m128i round_key(int round) {
    return _mm_loadu_si128(reinterpret_cast<const __m128i*>(kAesTables.round_keys[round]));
  }

  // Several blocks at once hide the instruction's latency.
  template <int Count>
  TLLM_AVX2 static void together(Block* blocks) {
    __m128i* place = reinterpret_cast<__m128i*>(blocks);
    __m128i state[Count];
    for (int i = 0; i < Count; ++i) state[i] = _mm_loadu_si128(place + i) ^ round_key(0);
    for (int round = 1; round < 10; ++round)
      for (int i = 0; i < Count; ++i) state[i] = _mm_aesenc_si128(state[i], round_key(round));
    for (int i = 0; i < Count; ++i) {
      const __m128i encrypted = _mm_aesenclast_si128(state[i], round_key(10));
      _mm_storeu_si128(place + i, encrypted ^ _mm_loadu_si128(place + i));
    }
  }

  TLLM_AVX2 void operator()(Block* blocks, int count) const {
    for (; count >= 8; blocks += 8, count -= 8) together<8>(blocks);
    for (; count; ++blocks, --count) together<1>(blocks);
  }
};

struct VaesHash {
  TLLM_AVX512 void operator()(Block* blocks, int count) const {
    __m512i keys[11];
    for (int round = 0; round <= 10; ++round)
      keys[round] = _mm512_broadcast_i32x4(AesNiHash::round_key(round));
    for (; count > 0; blocks += 4, count -= 4) {
      const __mmask8 present = count >= 4 ? 255 : (1 << 2 * count) - 1;
      const __m512i plain = _mm512_maskz_loadu_epi64(present, blocks);
      __m512i state = plain ^ keys[0];
      for (int round = 1; round < 10; ++round) state = _mm512_aesenc_epi128(state, keys[round]);
      _mm512_mask_storeu_epi64(blocks, present, _mm512_aesenclast_epi128(state, keys[10]) ^ plain);
    }
  }
};
#endif

}  // namespace tllm
