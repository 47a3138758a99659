// The CUDA versions of the operators that mpc.cpp declares.
#include <cuda_runtime.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/accelerator.h>

#include "operators.h"

namespace tllm {
namespace {

constexpr int kThreads = 128, kWarp = 32, kRows = 4;

__device__ const AesTables device_tables = make_aes_tables();

template <class Task>
__global__ void each_item(Task task, Size count) {
  __shared__ AesTables tables;
  for (int i = threadIdx.x; i < 256; i += blockDim.x) tables.mix[i] = device_tables.mix[i];
  for (int i = threadIdx.x; i < 44; i += blockDim.x)
    tables.round_keys[i / 4][i % 4] = device_tables.round_keys[i / 4][i % 4];
  __syncthreads();
  const Size item = Size(blockIdx.x) * blockDim.x + threadIdx.x;
  if (item < count) task.template run<1>(PortableHash{&tables}, item, 1);
}

// A warp takes one column and a few rows, so that its reads are contiguous even for one token.
__global__ void product_kernel(Product p, Size bands) {
  const Size warp = (Size(blockIdx.x) * blockDim.x + threadIdx.x) / kWarp;
  if (warp >= p.batches * p.columns * bands) return;
  const Size row = warp % bands * kRows, column = warp / bands % p.columns;
  const Size batch = warp / bands / p.columns;
  const Word* left = p.left + (batch * p.rows + row) * p.inner;
  const Word* right = p.right + (batch * p.columns + column) * p.inner;
  unsigned long long sums[kRows] = {};
  for (Size k = threadIdx.x % kWarp; k < p.inner; k += kWarp)
    for (int r = 0; r < kRows; ++r)
      if (row + r < p.rows) sums[r] += left[r * p.inner + k] * right[k];
  for (int r = 0; r < kRows; ++r) {
    for (int gap = kWarp / 2; gap; gap /= 2) sums[r] += __shfl_down_sync(~0u, sums[r], gap);
    if (threadIdx.x % kWarp == 0 && row + r < p.rows)
      p.out[(batch * p.rows + row + r) * p.columns + column] = sums[r];
  }
}

struct OnGpu {
  const Tensor& first;
  Size path;  // only the CPU has a choice

  template <class Kernel, class... Arguments>
  void launch(Kernel kernel, Size threads, Arguments... arguments) const {
    if (!threads) return;
    const torch::stable::accelerator::DeviceGuard guard(first.get_device_index());
    void* stream = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(first.get_device_index(), &stream));
    const unsigned blocks = (threads + kThreads - 1) / kThreads;
    kernel<<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(arguments...);
    const cudaError_t status = cudaGetLastError();
    STD_TORCH_CHECK(status == cudaSuccess, cudaGetErrorString(status));
  }

  void operator()(const Product& p) const {
    const Size bands = (p.rows + kRows - 1) / kRows;
    launch(product_kernel, p.batches * p.columns * bands * kWarp, p, bands);
  }

  template <class Task>
  void operator()(const Task& task, Size count) const {
    launch(each_item<Task>, count, task, count);
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(tllm_mpc, CUDA, m) { implement<OnGpu>(m); }

}  // namespace tllm
