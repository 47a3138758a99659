// Two devices whose memory is the host's. Values are real, and CUDA's rules on devices are enforced.
// pretend_accelerator.py builds this file, and is its only caller.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <cstring>
#include <mutex>
#include <set>

using namespace at;

namespace {

constexpr auto SIM = DeviceType::PrivateUse1;
constexpr int COUNT = 2;
thread_local DeviceIndex current = 0;
bool has_float64 = true;
int64_t capacity = 0;          // bytes, of each device
int64_t products[COUNT] = {};  // matrix products computed

// The current device. Work is synchronous, so streams and events do nothing.

struct Guard : c10::impl::NoOpDeviceGuardImpl<SIM> {
  Device getDevice() const override { return {SIM, current}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  DeviceIndex deviceCount() const noexcept override { return COUNT; }
  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeDevice(const DeviceIndex) const override {}
};

// Memory, counted so that it can run out and so that torch.accelerator can report it.

struct Memory : c10::DeviceAllocator {
  struct Block {
    void* data;
    size_t size;
    DeviceIndex device;
  };
  static inline std::mutex lock;
  static inline c10::CachingAllocator::Stat used[COUNT];

  DataPtr allocate(size_t size) override {
    TORCH_CHECK(current < COUNT, "invalid device ordinal");
    std::lock_guard held(lock);
    TORCH_CHECK_WITH(
        OutOfMemoryError, used[current].current + int64_t(size) <= capacity, "sim out of memory");
    used[current].increase(size);
    auto* block = new Block{c10::alloc_cpu(size), size, current};
    return {block->data, block, &release, Device(SIM, current)};
  }
  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    std::lock_guard held(lock);
    used[block->device].decrease(block->size);
    c10::free_cpu(block->data);
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const DataPtr&, Stream) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex device) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = stats.reserved_bytes[0] = used[device];
    return stats;
  }
  void resetAccumulatedStats(DeviceIndex device) override { used[device].reset_accumulated(); }
  void resetPeakStats(DeviceIndex device) override { used[device].reset_peak(); }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex device) override {
    return {std::max<int64_t>(0, capacity - used[device].current), capacity};
  }
} memory;

// A device's generator. As on a GPU, a seed gives other numbers than it does on the CPU.

struct Chance : c10::GeneratorImpl {
  Generator host = at::detail::createCPUGenerator();

  explicit Chance(DeviceIndex device)
      : GeneratorImpl(Device(SIM, device), DispatchKeySet(DispatchKey::PrivateUse1)) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(~seed); }
  uint64_t current_seed() const override { return ~host.current_seed(); }
  uint64_t seed() override { return ~host.seed(); }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  void set_state(const TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<TensorImpl> get_state() const override { return host.get_state().getIntrusivePtr(); }
  Chance* clone_impl() const override {
    auto* copy = new Chance(device().index());
    copy->host = host.clone();
    return copy;
  }
};

struct Hooks : PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  Generator getNewGenerator(DeviceIndex device) const override { return make_generator<Chance>(device); }
};

// The few operators that a device must have of its own.

ScalarType allowed(std::optional<ScalarType> asked) {
  ScalarType type = c10::dtype_or_default(asked);
  TORCH_CHECK_TYPE(
      has_float64 || (type != kDouble && type != kComplexDouble),
      "Like Apple's MPS, this device has no float64.");
  return type;
}

Tensor sim_empty(
    IntArrayRef size, std::optional<ScalarType> type, std::optional<Layout>,
    std::optional<Device> device, std::optional<bool>, std::optional<MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(
      size, &memory, DispatchKeySet(DispatchKey::PrivateUse1), allowed(type), format);
}

Tensor sim_empty_strided(
    IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> type, std::optional<Layout>,
    std::optional<Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(
      size, stride, &memory, DispatchKeySet(DispatchKey::PrivateUse1), allowed(type));
}

// The same memory, seen as a CPU tensor.
Tensor on_host(const Tensor& x) {
  return x.is_cpu() ? x : from_blob(x.data_ptr(), x.sizes(), x.strides(), x.options().device(kCPU));
}

Tensor sim_copy(const Tensor& from, const Tensor& to, bool) {
  // MPS would convert on the device, so `.to("cpu", float64)` fails where `.cpu().double()` works.
  if (!from.is_cpu()) allowed(to.scalar_type());
  if (to.numel()) on_host(to).copy_(on_host(from));
  return to;
}

Tensor sim_resize_and_copy(const Tensor& from, const Tensor& to) {
  return sim_copy(from, to.resize_(from.sizes()), false);
}

const Tensor& sim_resize(const Tensor& x, IntArrayRef size, std::optional<MemoryFormat>) {
  if (x.sizes() == size) return x;
  c10::DeviceGuard guard(x.device());
  x.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  const Storage& storage = x.storage();
  size_t needed = (x.numel() + x.storage_offset()) * x.itemsize();
  if (needed > storage.nbytes()) {
    DataPtr larger = memory.allocate(needed);
    if (storage.nbytes()) memcpy(larger.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(larger));
    storage.set_nbytes(needed);
  }
  return x;
}

Tensor& sim_set(Tensor& x, Storage storage, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  TensorImpl* inside = x.unsafeGetTensorImpl();
  inside->set_storage_keep_dtype(std::move(storage));
  inside->set_storage_offset(offset);
  stride.empty() ? inside->set_sizes_contiguous(size) : inside->set_sizes_and_strides(size, stride);
  return x;
}

Scalar sim_item(const Tensor& x) { return on_host(x).item(); }

Tensor sim_as_strided(
    const Tensor& x, IntArrayRef size, IntArrayRef stride, std::optional<int64_t> offset) {
  return native::as_strided_tensorimpl(x, size, stride, offset);
}

// Every other operator checks its arguments' devices, and then runs the CPU's kernel.

void check_and_run(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static const std::set<std::string> PRODUCTS = {"aten::mm", "aten::addmm", "aten::bmm"};
  const std::string& name = op.schema().name();
  std::optional<Device> first, target;
  auto see = [&](const Tensor& x) {
    if (!x.defined() || (x.is_cpu() && x.dim() == 0)) return;  // CPU scalars mix with anything
    if (!first) first = x.device();
    if (!x.is_cpu()) target = x.device();
    TORCH_CHECK(
        *first == x.device(), "Expected all tensors to be on the same device, but found ", *first,
        " and ", x.device(), " in ", name);
  };
  for (auto value = stack->end() - op.schema().arguments().size(); value != stack->end(); ++value) {
    if (value->isTensor()) {
      see(value->toTensor());
    } else if (value->isTensorList()) {
      for (const Tensor& x : value->toTensorVector()) see(x);
    } else if (value->isOptionalTensorList()) {  // indices, which may stay on the CPU
      for (const auto& x : value->toOptionalTensorVector()) {
        if (x && x->defined() && !x->is_cpu()) see(*x);
      }
    } else if (value->isGenerator()) {
      Generator given = value->toGenerator();
      TORCH_CHECK(given.device().type() == SIM, "Expected a device's generator in ", name);
      *value = given.get<Chance>()->host;
    }
  }
  if (target && PRODUCTS.contains(name)) ++products[target->index()];
  c10::OptionalDeviceGuard guard(target);
  native::cpu_fallback(op, stack);
}

}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);
REGISTER_ALLOCATOR(SIM, &memory);

TORCH_LIBRARY(sim, m) {
  RegisterPrivateUse1HooksInterface(new Hooks);
  m.def("configure", [](bool float64, int64_t bytes) { has_float64 = float64, capacity = bytes; });
  m.def("products", [](int64_t device) { return products[device]; });
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", sim_empty);
  m.impl("empty_strided", sim_empty_strided);
  m.impl("_copy_from", sim_copy);
  m.impl("_copy_from_and_resize", sim_resize_and_copy);
  m.impl("resize_", sim_resize);
  m.impl("set_.source_Storage", native::set_);
  m.impl("set_.source_Storage_storage_offset", sim_set);
  m.impl("_local_scalar_dense", sim_item);
  m.impl("as_strided", sim_as_strided);
  m.impl("view", native::view);
  m.impl("unfold", native::unfold);
  m.impl("_reshape_alias", native::_reshape_alias);
  // torch's stand-in for this one fails on channels-last images.
  m.impl("native_group_norm", torch::CppFunction::makeFromBoxedFunction<&check_and_run>());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&check_and_run>());
}

// Autocast, with the part of CUDA's lists that language models meet.

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

namespace at::autocast {
TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
#define LOW(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
#define FULL(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32)
  LOW(linear) LOW(matmul) LOW(mm) LOW(bmm) LOW(addmm) LOW(mv) LOW(baddbmm) LOW(einsum)
  LOW(conv1d) LOW(conv2d) LOW(scaled_dot_product_attention)
  FULL(layer_norm) FULL(exp) FULL(log) FULL(rsqrt) FULL(pow, Tensor_Scalar) FULL(softplus)
  FULL(kl_div) FULL(nll_loss) FULL(logsumexp) FULL(cosine_similarity)
  KERNEL_PRIVATEUSEONE(softmax, int, fp32_set_opt_dtype)
  KERNEL_PRIVATEUSEONE(log_softmax, int, fp32_set_opt_dtype)
}
}  // namespace at::autocast
