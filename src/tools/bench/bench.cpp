#include "tools/bench/bench.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <functional>
#include <map>

#include "core/backend.h"
#include "core/nibbles.h"
#include "core/text.h"
#include "lanewise/lanewise.h"
#include "ops/registry.h"

namespace lanewise::bench {
namespace {

using enum DType;

Timing time_calls(Device device, int64_t bytes, const std::function<void()>& call) {
  using Clock = std::chrono::steady_clock;
  constexpr size_t kWarmUp = 2;
  constexpr size_t kFewest = 5;
  constexpr size_t kMost = 41;
  constexpr double kEnoughSeconds = 0.1;
  for (size_t i = 0; i < kWarmUp; ++i) call();
  synchronize(device);
  std::vector<double> seconds;
  double total = 0;
  while (seconds.size() < kFewest || (seconds.size() < kMost && total < kEnoughSeconds)) {
    const Clock::time_point start = Clock::now();
    call();
    synchronize(device);
    total += seconds.emplace_back(std::chrono::duration<double>(Clock::now() - start).count());
  }
  std::ranges::sort(seconds);
  return {bytes, seconds[seconds.size() / 2]};
}

/// Uniform in [-4, 4), made on the device.
void randomize(Tensors tensors, int seed) {
  static const Kernel uniform = kernel("uniform", {"like"}, {"seed"}, [](auto like, auto seed) {
    const Value x = cast(random_bits(seed) >> 8, Float32) * 0x1p-21 - 4;
    return like.dtype() == Bool ? x > 0 : cast(is_float(like.dtype()) ? x : x * 32, like.dtype());
  });
  uniform({tensors, seed}, {.out = tensors});
}

int64_t bytes_of(std::initializer_list<Tensor> tensors) {
  int64_t bytes = 0;
  for (const Tensor& tensor : tensors) bytes += byte_end(tensor.size(), tensor.dtype());
  return bytes;
}

/// Matrices of one shape, made when first used.
class Operands {
 public:
  Operands(Device device, int64_t size)
      : device(device), size(size), rows(int64_t{1} << std::countr_zero<uint64_t>(size) / 2) {}

  const Tensor& input(DType dtype, int which = 0) {
    const auto [place, is_new] = inputs_.try_emplace({dtype, which});
    if (is_new) {
      place->second = Tensor::empty({rows, size / rows}, dtype, device);
      randomize(place->second, static_cast<int>(inputs_.size()));
    }
    return place->second;
  }

  Tensor output(DType dtype) {
    if (output_.data() == nullptr) output_ = Tensor::empty({size}, Float32, device);
    return {output_.data(), dtype, {rows, size / rows}, {}, device, output_.owner()};
  }

  const Device device;
  const int64_t size;
  const int64_t rows;

 private:
  std::map<std::pair<DType, int>, Tensor> inputs_;
  Tensor output_;
};

using Job = std::function<Timing(Operands&)>;

Job unary(DType from, DType to,
          const std::function<void(const Tensor& x, const Tensor& out)>& call) {
  return [=](Operands& operands) {
    const Tensor x = operands.input(from);
    const Tensor out = operands.output(to);
    return time_calls(operands.device, bytes_of({x, out}), [&] { call(x, out); });
  };
}

Job copying() {
  return unary(Float32, Float32, [](const Tensor& x, const Tensor& out) {
    static const Kernel copy = kernel("copy", {"x"}, [](auto element) { return element; });
    copy({x}, {.out = out});
  });
}

template <Rounding Mode>
void convert(const Tensor& x, const Tensor& out) {
  cast(x, out.dtype(), Mode, false, 0, {.out = out});
}

/// `view` makes the second choice from a dense matrix.
Job choosing(Tensor (*view)(const Tensor& matrix)) {
  return [=](Operands& operands) {
    const Tensor mask = operands.input(Bool);
    const Tensor a = operands.input(Float32);
    const Tensor b = view(operands.input(Float32, 1));
    const Tensor out = operands.output(Float32);
    return time_calls(operands.device, bytes_of({mask, a, b, out}),
                      [&] { where(mask, a, b, {.out = out}); });
  };
}

/// Gives each call the tensors that it made for the first, as a framework's allocator would.
class Recycler : public Host {
 public:
  Tensor allocate(const View& wanted) override {
    if (next == made_.size()) made_.push_back(Host::allocate(wanted));
    return made_[next++];
  }

  size_t next = 0;

 private:
  std::vector<Tensor> made_;
};

/// A layer of bfloat16 rows. In `inputs` an x stands for such rows, and a w for a weight.
Job layer(std::string_view name, int64_t width, std::string_view inputs, bool is_backward) {
  return [=](Operands& operands) {
    const ops::Entry& entry = ops::find(name);
    const Kernel& kernel = entry.with().kernel();
    const int64_t columns = std::min(width, operands.size);
    const auto rows = [&](int which) {
      return operands.input(BFloat16, which)
          .as_strided({operands.size / columns, columns}, {columns, 1});
    };
    std::vector<Tensor> tensors(kernel.definition().tensors.size());
    std::vector<std::string_view> wanted;
    for (int k = 0; std::cmp_less(k, inputs.size()); ++k) {
      tensors[k] = inputs[k] == 'x'
                       ? rows(k)
                       : rows(1).as_strided({columns}, {1}, k * columns % operands.size);
      if (name != "rope" || k == 0) wanted.push_back(kernel.definition().tensors[k]);
    }
    std::vector<Argument> arguments(tensors.begin(), tensors.end());
    for (const std::string& scalar : kernel.definition().scalars)
      arguments.push_back(scalar == "eps" ? Argument(1e-6) : Argument(false));

    const Tensor incoming = rows(2);
    const Tensors gradients[] = {incoming};
    // rope's backward pass has no need of x.
    const int64_t read = std::ranges::count(inputs, 'x');
    const int64_t moved = is_backward && name != "rope" ? 2 * read + 1 : read + 1;
    Recycler host;
    return time_calls(operands.device, moved * bytes_of({incoming}), [&] {
      host.next = 0;
      is_backward ? backward(kernel, arguments, gradients, wanted, {.host = &host})
                  : kernel(arguments, {}, {.host = &host});
    });
  };
}

/// The loss alone, since C++ has no autograd to join its two steps' gradients.
Timing loss(Operands& operands) {
  const int64_t classes = std::min<int64_t>(131072, operands.size);
  const int64_t rows = operands.size / classes;
  const Tensor logits = operands.input(BFloat16).as_strided({rows, classes}, {classes, 1});
  const Tensor target = Tensor::zeros({rows}, Int64, operands.device);
  Recycler host;
  return time_calls(operands.device, bytes_of({logits}), [&] {
    host.next = 0;
    cross_entropy(logits, target, {}, {.host = &host});
  });
}

std::vector<int64_t> gpt2_counts() {
  constexpr int64_t kWidth = 768;
  std::vector<int64_t> counts{50257 * kWidth, 1024 * kWidth};
  for (int layer = 0; layer < 12; ++layer) {
    counts.insert(counts.end(),
                  {kWidth, kWidth, 3 * kWidth * kWidth, 3 * kWidth, kWidth * kWidth, kWidth, kWidth,
                   kWidth, 4 * kWidth * kWidth, 4 * kWidth, 4 * kWidth * kWidth, kWidth});
  }
  counts.insert(counts.end(), {kWidth, kWidth});
  return counts;
}

Timing whole_step(Operands& operands) {
  constexpr int64_t kBytesPerParameter = 32;
  const Device device = operands.device;
  std::vector<Tensor> params;
  std::vector<Tensor> grads;
  int64_t total = 0;
  for (const int64_t full : gpt2_counts()) {
    const int64_t count = std::max<int64_t>(full / (kFullSize / operands.size), 1);
    params.push_back(Tensor::empty({count}, Float32, device));
    grads.push_back(Tensor::empty({count}, Float32, device));
    total += count;
  }
  randomize(params, 1);
  randomize(grads, 2);
  AdamW optimizer(params);
  optimizer.max_grad_norm = 1;
  GradScaler scaler(device);
  return time_calls(device, total * kBytesPerParameter, [&] {
    optimizer.step(grads, scaler);
    scaler.update();
  });
}

struct Case {
  std::string name;
  Job job;
};

/// An operation of one tensor. If it has a word to choose, each word is a case: "gelu tanh".
void add_unary(std::vector<Case>& all, const ops::Entry& entry) {
  const std::vector<std::string_view>& words = entry.parameters.back().words;
  for (int choice = 0; choice == 0 || std::cmp_less(choice, words.size()); ++choice) {
    const std::string name = choice == 0 ? text(entry.name) : text(entry.name, " ", words[choice]);
    const auto call = [&entry, choice](const Tensor& x, const Tensor& out) {
      entry.with({choice}).kernel()({x}, {.out = out});
    };
    for (const DType dtype : {Float32, BFloat16}) {
      all.push_back({text(name, " ", dtype), unary(dtype, dtype, call)});
    }
  }
}

std::vector<Case> cases() {
  std::vector<Case> all{{"copy", copying()}};
  for (const ops::Entry& entry : ops::all()) {
    if (entry.is_timed) add_unary(all, entry);
  }
  using In = const Tensor&;
  all.push_back(
      {"clamp int8", unary(Int8, Int8, [](In x, In out) { clamp(x, -9, 9, {.out = out}); })});

  for (const auto& [from, to] : {std::pair{Float32, BFloat16},
                                 {BFloat16, Float32},
                                 {Float32, Float16},
                                 {Float32, Int8},
                                 {BFloat16, Float8E4M3FN}}) {
    all.push_back(
        {text("cast ", from, " to ", to),
         unary(from, to,
               is_float(to) ? convert<Rounding::NearestEven> : convert<Rounding::TowardZero>)});
  }
  all.push_back({"cast float32 to bfloat16 stochastic",
                 unary(Float32, BFloat16, convert<Rounding::Stochastic>)});

  all.push_back({"where dense", choosing([](In b) { return b; })});
  all.push_back(
      {"where broadcast", choosing([](In b) { return b.as_strided({b.shape()[1]}, {1}); })});
  all.push_back({"where transposed", choosing([](In b) {
                   return b.as_strided(b.shape(), {1, b.shape()[0]});
                 })});
  using Layer = std::tuple<std::string_view, int64_t, std::string_view>;
  for (const auto& [name, width, inputs] : {Layer{"rms_norm", 128, "xw"},
                                            {"rms_norm", 2048, "xw"},
                                            {"rms_norm", 8192, "xw"},
                                            {"layer_norm", 4096, "xww"},
                                            {"softmax", 4096, "x"},
                                            {"swiglu", 4096, "xx"},
                                            {"rope", 128, "xww"}}) {
    all.push_back({text("layer ", name, " ", width), layer(name, width, inputs, false)});
    all.push_back(
        {text("layer ", name, " ", width, " backward"), layer(name, width, inputs, true)});
  }
  all.push_back({"layer cross_entropy 131072", loss});
  all.push_back({"step gpt2", whole_step});
  return all;
}

}  // namespace

std::vector<std::string> names() {
  std::vector<std::string> all;
  for (const Case& each : cases()) all.push_back(each.name);
  return all;
}

std::vector<Device> real_devices() {
  std::vector<Device> real = devices();
  std::erase_if(real, [](Device device) {
    try {
      return runtime(device).is_software();
    } catch (const DeviceError&) {
      return true;  // `lanewise devices` says why
    }
  });
  return real;
}

int64_t fitting_size(Device device) {
  constexpr double kLongEnough = 0.004;
  constexpr int64_t kGrowth = 4;
  for (int64_t size = 1 << 20; size <= kFullSize; size *= kGrowth) {
    try {
      Operands operands(device, size);
      // The other cases need room for as many operands again, and more.
      for (int which = 1; which <= 3; ++which) operands.input(Float32, which);
      if (copying()(operands).seconds > kLongEnough) return size;
    } catch (const OutOfMemory&) {
      return size / kGrowth;
    }
  }
  return kFullSize;
}

std::vector<Timing> measure(Device device, std::span<const std::string> names, int64_t size) {
  if (size < kLeastSize || size > kFullSize || !std::has_single_bit<uint64_t>(size)) {
    throw ValueError(text("bench: size is ", size, ", but must be a power of two from ", kLeastSize,
                          " to ", kFullSize));
  }
  const std::vector<Case> all = cases();
  Operands operands(device, size);
  std::vector<Timing> timings;
  for (const std::string& name : names) {
    const auto found = std::ranges::find(all, name, &Case::name);
    if (found == all.end()) throw ValueError(text("bench: there is no case '", name, "'"));
    timings.push_back(found->job(operands));
  }
  return timings;
}

}  // namespace lanewise::bench
