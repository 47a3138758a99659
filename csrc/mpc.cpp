// The operators of private inference, and their CPU versions. `path` caps the instruction set.
#include "product.h"

namespace tllm {
namespace {

struct OnCpu {
  const Tensor& first;
  Size allowed;

  Size path() const { return std::min<Size>(allowed, best_path()); }

  void operator()(const Product& product) const {
#if TLLM_X86
    if (path() == kAvx512) return multiply<Avx512Lanes>(product);
    if (path() == kAvx2) return multiply<Avx2Lanes>(product);
#endif
    multiply<PortableLanes>(product);
  }

  template <class Task>
  void operator()(const Task& task, Size count) const {
#if TLLM_X86
    if (path() == kAvx512) return in_tiles(task, count, VaesHash{});
    if (path() == kAvx2) return in_tiles(task, count, AesNiHash{});
#endif
    in_tiles(task, count, PortableHash{&kAesTables});
  }

  template <class Task, class Hash>
  static void in_tiles(const Task& task, Size count, Hash hash) {
    constexpr int kTile = 16;
    torch::stable::parallel_for(0, count, 2048, [&](Size begin, Size end) {
      for (; begin < end; begin += kTile)
        task.template run<kTile>(hash, begin, int(std::min<Size>(kTile, end - begin)));
    });
  }
};

Size packed_words(Size count, Size bits) {
  STD_TORCH_CHECK(count >= 0 && bits >= 1 && bits <= 64, "a value has 1 to 64 bits");
  return (count * bits + 63) / 64;
}

// The low bits of each value, end to end.
Tensor pack(Tensor values, Size bits) {
  const Size count = values.size(0), size = packed_words(count, bits);
  Tensor packed = torch::stable::new_zeros(values, {size});
  const Word *in = words(values, {count}, values), kept = ~Word(0) >> (64 - bits);
  Word* out = words(packed, {size}, values);
  for (Word i = 0, at = 0; i < Word(count); ++i, at += bits) {
    out[at / 64] |= (in[i] & kept) << at % 64;
    if (at % 64 + bits > 64) out[at / 64 + 1] = (in[i] & kept) >> (64 - at % 64);
  }
  return packed;
}

Tensor unpack(Tensor packed, Size count, Size bits) {
  const Word* in = words(packed, {packed_words(count, bits)}, packed);
  const Word kept = ~Word(0) >> (64 - bits);
  Tensor values = torch::stable::new_empty(packed, {count});
  Word* out = words(values, {count}, packed);
  for (Word i = 0, at = 0; i < Word(count); ++i, at += bits) {
    const Word rest = at % 64 + bits > 64 ? in[at / 64 + 1] << (64 - at % 64) : 0;
    out[i] = (in[at / 64] >> at % 64 | rest) & kept;
  }
  return values;
}

Size fastest_path() { return best_path(); }

}  // namespace

STABLE_TORCH_LIBRARY(tllm_mpc, m) {
  m.def("ring_product(Tensor left, Tensor right, int path) -> Tensor");
  m.def("generate_keys(Tensor alpha, Tensor roots0, Tensor roots1, Tensor payload, int bits, "
        "int path) -> Tensor");
  m.def("compare(Tensor keys, Tensor roots, Tensor points, int bits, int payload, int party, "
        "int path) -> Tensor");
  m.def("look_up(Tensor keys, Tensor roots, Tensor starts, Tensor rows, Tensor table, int bits, "
        "int party, int path) -> Tensor");
  m.def("pack(Tensor values, int bits) -> Tensor");
  m.def("unpack(Tensor packed, int count, int bits) -> Tensor");
  m.def("fastest_path() -> int");
}

STABLE_TORCH_LIBRARY_IMPL(tllm_mpc, CPU, m) {
  implement<OnCpu>(m);
  m.impl("pack", TORCH_BOX(&pack));
  m.impl("unpack", TORCH_BOX(&unpack));
}

STABLE_TORCH_LIBRARY_IMPL(tllm_mpc, CompositeExplicitAutograd, m) {
  m.impl("fastest_path", TORCH_BOX(&fastest_path));
}

}  // namespace tllm
