// Kernels: written once over Value, run over lists of tensors on any device.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "lanewise/error.h"
#include "lanewise/tensor.h"
#include "lanewise/value.h"

namespace lanewise {

inline constexpr int kMaxParameters = 64;
inline constexpr size_t kMaxListLength = 1 << 24;

/// A number, a one-element tensor on the device, or nothing. A new number compiles nothing.
struct Scalar {
  enum class Form : uint8_t { Absent, Constant, Number, Tensor };

  Form form = Form::Absent;
  DType dtype = DType::Float64;
  uint64_t bits = 0;
  View view;

  Scalar() = default;
  /// A bool is a constant: the body can branch on it, and each value has its own kernel.
  Scalar(bool flag) : form(Form::Constant), dtype(DType::Bool), bits(flag) {}
  template <std::floating_point T>
  Scalar(T number)
      : form(Form::Number), bits(std::bit_cast<uint64_t>(static_cast<double>(number))) {}
  template <std::integral T>
  Scalar(T number)
      : form(Form::Number),
        dtype(std::in_range<int64_t>(number) ? DType::Int64 : DType::UInt64),
        bits(static_cast<uint64_t>(number)) {}
  Scalar(const View& tensor) : form(tensor.present() ? Form::Tensor : Form::Absent), view(tensor) {}
  Scalar(const Tensor& tensor) : Scalar(tensor.view()) {}

  /// An integer that the body can read while tracing.
  static Scalar constant(int64_t value) {
    Scalar scalar(value);
    scalar.form = Form::Constant;
    return scalar;
  }
};

/// What a call passes for one parameter, borrowed for that call: tensors, one scalar, or a scalar
/// for each tensor (for each group, in a call with groups).
class Argument {
 public:
  Argument() = default;
  template <std::convertible_to<Tensors> T>
  Argument(const T& tensors) : tensors_(tensors) {}
  template <class T>
  requires std::is_arithmetic_v<T> Argument(T number) : one_(number) {}
  Argument(const Scalar& scalar) : one_(scalar) {}
  Argument(std::span<const Scalar> scalars) : many_(scalars), is_many_(true) {}
  Argument(const std::vector<Scalar>& scalars) : Argument(std::span(scalars)) {}

  const Tensors& tensors() const { return tensors_; }
  std::span<const Scalar> scalars() const { return is_many_ ? many_ : std::span(&one_, 1); }
  bool is_list() const { return tensors_ ? tensors_.is_list() : is_many_; }
  size_t size() const { return tensors_ ? tensors_.size() : scalars().size(); }

 private:
  Tensors tensors_;
  Scalar one_;
  std::span<const Scalar> many_;
  bool is_many_ = false;
};

/// A kernel's name, parameters and body. The body gets the tensors, then the scalars.
struct Definition {
  std::string name;
  std::vector<std::string> tensors;
  std::vector<std::string> scalars;
  std::function<std::vector<Value>(std::span<const Value>)> body;
  /// If false, the tensors at one place of the lists must have one shape.
  bool broadcasts = true;
  /// A kernel that makes no new list may name a tensor whose gaps leave their places out.
  int gaps_in = -1;
  /// In place of `broadcasts`: see the function `by_size`.
  bool by_size = false;
};

class Plan;

/// Lets a framework make a call's new tensors, and wrap its launches.
class Host {
 public:
  virtual ~Host() = default;
  virtual Tensor allocate(const View& wanted);
  virtual void run(Plan& plan, Stream stream);
};

struct Options {
  /// Where the kernel's result goes; without it, to new tensors.
  Tensors out{};
  /// A one-element tensor on the device. If it is not zero, nothing is written. It may also be a
  /// scalar of the kernel, such as a flag that the kernel raises, and counts as it was before.
  Tensors skip_if{};
  Stream stream{};
  Host* host = nullptr;
};

/// A call's results: new tensors, or those of `out`, unless that is a foreign list. With one result
/// it converts to a Tensor or a list.
class Results {
 public:
  struct Item {
    std::vector<Tensor> tensors;
    bool is_list;
  };

  explicit Results(std::vector<Item> results = {}) : results_(std::move(results)) {}
  Results(const Results&) = default;
  Results(Results&&) = default;
  Results& operator=(const Results&) = default;
  Results& operator=(Results&&) = default;
  ~Results();

  size_t size() const { return results_.size(); }
  Results operator[](size_t index) const { return Results({results_.at(index)}); }

  operator Tensor() const;
  operator std::vector<Tensor>() const { return only().tensors; }
  operator Tensors() const;

  std::span<const Item> items() const { return results_; }
  /// The one result.
  const Item& only() const;

 private:
  friend struct Places;

  std::vector<Item> results_;
  /// Whether a later call with `out` may reuse the lists' memory.
  bool is_reused_ = false;
};

/// Copies are cheap, and share what has been traced and compiled. Any thread may call one.
class Kernel {
 public:
  explicit Kernel(Definition definition);

  const Definition& definition() const;

  Results operator()(std::initializer_list<Argument> arguments, const Options& options = {}) const;

  /// With a place for each of several results. A default Tensors gets new tensors.
  Results operator()(std::span<const Argument> arguments, std::span<const Tensors> out,
                     const Options& options = {}) const;

  struct Cache;
  explicit Kernel(std::shared_ptr<Cache> cache) : cache_(std::move(cache)) {}
  const std::shared_ptr<Cache>& cache() const { return cache_; }

 private:
  std::shared_ptr<Cache> cache_;
};

/// The same kernel with the rule of apex's multi_tensor_apply in place of broadcasting: the tensors
/// at one place of the lists, those of `out` too, must have as many elements. If their shapes
/// differ they must be dense, and are matched in memory order. A new result is like the first
/// tensor.
Kernel by_size(const Kernel& kernel);

namespace detail {

template <size_t>
using EachValue = Value;

template <class Sequence>
struct Bodies;

/// Of bodies that take a value for each of these places.
template <size_t... Place>
struct Bodies<std::index_sequence<Place...>> {
  /// Picks the form for values of an overloaded function, such as `sqrt`.
  using Function = Value (*)(EachValue<Place>...);
  template <class Body>
  static constexpr bool kIncludes = std::is_invocable_v<const Body&, EachValue<Place>&...>;
};

template <size_t Arity>
using BodiesOf = Bodies<std::make_index_sequence<Arity>>;

}  // namespace detail

/// Adapts a lambda of `Arity` values to Definition::body.
template <size_t Arity, class Body = typename detail::BodiesOf<Arity>::Function>
auto spread(Body body) {
  constexpr bool kFits = detail::BodiesOf<Arity>::template kIncludes<Body>;
  static_assert(kFits, "a kernel's lambda must take one Value for each tensor and scalar named");
  return [body](std::span<const Value> values) -> std::vector<Value> {
    std::array<Value, Arity> arguments;
    std::copy_n(values.begin(), Arity, arguments.begin());
    if constexpr (!kFits) {  // so that no other error follows
      return {};
    } else if constexpr (std::is_void_v<decltype(std::apply(body, arguments))>) {
      std::apply(body, arguments);
      return {};
    } else if constexpr (std::is_convertible_v<decltype(std::apply(body, arguments)), Value>) {
      return {Value(std::apply(body, arguments))};
    } else {
      return std::apply([](auto... results) { return std::vector<Value>{Value(results)...}; },
                        std::apply(body, arguments));
    }
  };
}

/// A kernel from a generic lambda that returns a Value, a tuple of them, or nothing:
///
///     auto axpy = lw::kernel("axpy", {"x", "y"}, {"a"},
///                            [](auto x, auto y, auto a) { return a * x + y; });
template <size_t TensorCount, size_t ScalarCount,
          class Body = typename detail::BodiesOf<TensorCount + ScalarCount>::Function>
Kernel kernel(std::string name, const char* const (&tensors)[TensorCount],
              const char* const (&scalars)[ScalarCount], Body body) {
  return Kernel({std::move(name),
                 {tensors, tensors + TensorCount},
                 {scalars, scalars + ScalarCount},
                 spread<TensorCount + ScalarCount>(body)});
}

template <size_t TensorCount, class Body = typename detail::BodiesOf<TensorCount>::Function>
Kernel kernel(std::string name, const char* const (&tensors)[TensorCount], Body body) {
  return Kernel({std::move(name), {tensors, tensors + TensorCount}, {}, spread<TensorCount>(body)});
}

}  // namespace lanewise
