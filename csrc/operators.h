// The operators' checks and outputs, for any device. `Run` carries out one of the tasks in fss.h.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include "fss.h"

namespace tllm {

using torch::stable::Tensor;
using Size = std::int64_t;

// The tensor's words, if it has this shape and is on the same device as `beside`.
inline Word* words(const Tensor& tensor, std::initializer_list<Size> shape, const Tensor& beside) {
  bool fits = tensor.scalar_type() == torch::headeronly::ScalarType::Long &&
              tensor.is_contiguous() && tensor.dim() == Size(shape.size()) &&
              tensor.get_device_index() == beside.get_device_index();
  Size axis = 0;
  for (const Size size : shape) fits = fits && tensor.size(axis++) == size;
  STD_TORCH_CHECK(fits, "expected contiguous int64 tensors of matching shapes, on one device");
  return static_cast<Word*>(tensor.data_ptr());
}

inline Tree tree_of(Size bits, Size payload) {
  STD_TORCH_CHECK(payload >= 0 && payload <= kMostPayload, "a payload has at most four words");
  STD_TORCH_CHECK(bits >= 1 && bits <= (payload ? 62 : 64), "the domain is too small or too large");
  return {int(bits), int(payload)};
}

// out[b, m, n] = sum over k of left[b, m, k] * right[b, n, k], modulo 2^64.
struct Product {
  Size batches, rows, columns, inner;
  const Word *left, *right;
  Word* out;
};

template <class Run>
Tensor ring_product(Tensor left, Tensor right, Size path) {
  const Size batches = left.size(0), rows = left.size(1), inner = left.size(2);
  const Size columns = right.size(1);
  Tensor out = torch::stable::new_empty(left, {batches, rows, columns});
  Run{left, path}(Product{batches, rows, columns, inner, words(left, {batches, rows, inner}, left),
                          words(right, {batches, columns, inner}, left),
                          words(out, {batches, rows, columns}, left)});
  return out;
}

template <class Run>
Tensor generate_keys(Tensor alpha, Tensor roots0, Tensor roots1, Tensor payload, Size bits,
                     Size path) {
  const Size count = alpha.size(0);
  const Tree tree = tree_of(bits, payload.size(1));
  Tensor keys = torch::stable::new_empty(alpha, {count, Size(tree.key_words())});
  Run{alpha, path}(Generate{tree, words(alpha, {count}, alpha),
                            {words(roots0, {count, 2}, alpha), words(roots1, {count, 2}, alpha)},
                            words(payload, {count, tree.payload}, alpha),
                            words(keys, {count, tree.key_words()}, alpha)},
                   count);
  return keys;
}

template <class Run>
Tensor compare(Tensor keys, Tensor roots, Tensor points, Size bits, Size payload, Size party,
               Size path) {
  const Size count = points.size(0), each = points.size(1);
  const Tree tree = tree_of(bits, payload);
  Tensor out = torch::stable::new_empty(keys, {count, each});
  Run{keys, path}(Compare{tree, party != 0, int(each), words(keys, {count, tree.key_words()}, keys),
                          words(roots, {count, 2}, keys), words(points, {count, each}, keys),
                          words(out, {count, each}, keys)},
                  count * each);
  return out;
}

// The caller keeps `rows` within the table.
template <class Run>
Tensor look_up(Tensor keys, Tensor roots, Tensor starts, Tensor rows, Tensor table, Size bits,
               Size party, Size path) {
  const Size count = starts.size(0), window = table.size(1);
  const Tree tree = tree_of(bits, table.size(2));
  STD_TORCH_CHECK(tree.payload && window >= 1 && window <= Size(1) << (bits < 30 ? bits : 30),
                  "the window does not fit the domain");
  LookUp task{tree, party != 0, int(window), words(keys, {count, tree.key_words()}, keys),
              words(roots, {count, 2}, keys), words(starts, {count}, keys),
              words(rows, {count}, keys), words(table, {table.size(0), window, tree.payload}, keys)};
  Tensor out = torch::stable::new_empty(keys, {count, Size(task.pieces())});
  task.out = words(out, {count, task.pieces()}, keys);
  Run{keys, path}(task, count * task.pieces());
  return out;
}

template <class Run, class Library>
void implement(Library& library) {
  library.impl("ring_product", TORCH_BOX(&ring_product<Run>));
  library.impl("generate_keys", TORCH_BOX(&generate_keys<Run>));
  library.impl("compare", TORCH_BOX(&compare<Run>));
  library.impl("look_up", TORCH_BOX(&look_up<Run>));
}

}  // namespace tllm
