#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "tilewright/argument.h"
#include "tilewright/check.h"
#include "tilewright/memory.h"
#include "tilewright/tune.h"

namespace tilewright {

namespace runtime {
class Specialisation;
class SpecialisationCache;
}  // namespace runtime

namespace detail {

template <class T>
constexpr bool is_constant = std::is_arithmetic_v<T> || std::is_enum_v<T>;

/// Parameter `position` of the kernel that is being defined.
template <class T>
T parameter(int position) {
  if constexpr (std::is_floating_point_v<T>) {
    return static_cast<T>(parameter<double>(position));
  } else {
    return static_cast<T>(parameter<int64_t>(position));
  }
}
template <>
int64_t parameter(int position);
template <>
double parameter(int position);
template <>
Tile parameter(int position);
template <>
Tensor parameter(int position);
template <>
TensorList parameter(int position);
template <>
std::optional<Tensor> parameter(int position);
template <>
std::optional<TensorList> parameter(int position);

template <class T>
Argument argument(const T& value) {
  if constexpr (std::is_floating_point_v<T>) {
    return static_cast<double>(value);
  } else if constexpr (is_constant<T> && !std::is_same_v<T, bool>) {
    return static_cast<int64_t>(value);
  } else if constexpr (std::is_same_v<T, std::nullopt_t>) {
    return {};
  } else {
    return value;
  }
}

/// Records what the kernel that is being defined returns.
void returns(const Tensor& result);
void returns(const std::vector<Tensor>& results);

}  // namespace detail

/// A kernel, compiled on first use for each set of argument types. Any thread may call it.
///
///     const Kernel twice("twice", {"x", "y"}, [](Tensor x, Tensor y) {
///       tiles(x.shape(0), [&](Span i) { y(i) = 2 * x(i); });
///     });
///     twice(input, output);
class Kernel {
 public:
  /// A parameter of `body` is a Tensor or a TensorList (either may be optional), a Tile (a scalar
  /// that is known at run time), or a number or an enum (a constant, compiled into the kernel).
  /// It returns nothing, or a Tensor or a vector of them that it made with `output`.
  template <class Body>
  Kernel(std::string name, const std::vector<std::string>& parameters, Body body)
      : Kernel(std::move(name), parameters, define(std::function(std::move(body)))) {}

  /// Takes TensorViews, vectors of them, numbers, enums and std::nullopt.
  template <class... Arguments>
  void operator()(const Arguments&... arguments) const {
    launch(std::vector<Argument>{detail::argument(arguments)...});
  }

  /// Runs where the tensors are. On a GPU it only queues the work on `stream`, which is a CUstream
  /// or a cudaStream_t. Null is the default stream. A kernel that returns tensors takes memory for
  /// them after its arguments, which may hold anything.
  void launch(std::span<const Argument> arguments, void* stream = nullptr) const;

  /// As `launch`, but allocates the tensors that the kernel returns.
  std::vector<Array> call(const std::vector<Argument>& arguments, void* stream = nullptr) const;

  /// The backward of a kernel that returns tensors. It takes the same arguments, and then for each
  /// result its gradient, or std::nullopt for zeros. It returns the gradients of the parameters
  /// that are `wanted`, or by default of all the tensors of floats.
  Kernel vjp(const std::vector<std::string>& wanted = {}) const;

  /// Runs the kernel in the checking interpreter, which writes the same outputs, and throws a
  /// CheckError at the first mistake that it finds. Tensors on a GPU are copied out and back.
  CheckReport check(const std::vector<Argument>& arguments, const CheckOptions& options = {}) const;

  /// The code for these arguments, as text. `target` is "cpu", "cuda" or "ir", or
  /// "ir:PASS" or "ir:cuda:PASS" for the IR after a pass.
  std::string source(const std::vector<Argument>& arguments, std::string_view target = "cpu") const;

  /// Writes `path`.h and `path`.cpp, which hold a C function with the files' name, for arguments
  /// of these types and these constants. `target` is "avx512", "avx2", "baseline", or by
  /// default this processor's. Failing to write is a `std::filesystem::filesystem_error`.
  void export_to(const std::string& path, const std::vector<Argument>& arguments,
                 std::string_view target = {}) const;

  /// Times each of `calls`, which differ in their constants, and then tries other tile sizes for
  /// the fastest call. Only copies of the outputs are written. Later calls with similar shapes use
  /// the best tile sizes.
  Tuning tune(const std::vector<std::vector<Argument>>& calls,
              const TuneOptions& options = {}) const;

 private:
  friend class runtime::SpecialisationCache;

  struct Definition {
    std::function<void()> record;
    std::vector<bool> constants;
    bool returns;
  };

  template <class Result, class... Parameters>
  static Definition define(std::function<Result(Parameters...)> body) {
    const auto record = [body]<int... positions>(std::integer_sequence<int, positions...>) {
      if constexpr (std::is_void_v<Result>) {
        body(detail::parameter<std::decay_t<Parameters>>(positions)...);
      } else {
        detail::returns(body(detail::parameter<std::decay_t<Parameters>>(positions)...));
      }
    };
    return {[record] { record(std::make_integer_sequence<int, sizeof...(Parameters)>()); },
            {detail::is_constant<std::decay_t<Parameters>>...},
            !std::is_void_v<Result>};
  }

  Kernel(std::string name, const std::vector<std::string>& parameters, Definition definition);

  runtime::Specialisation& specialise(std::span<const Argument> arguments) const;

  std::function<void()> record_;
  bool returns_;
  std::vector<std::vector<std::string>> derivatives_;  ///< What each call of `vjp` wanted.
  std::shared_ptr<runtime::SpecialisationCache> specialisations_;
};

/// Waits for every GPU that has run a kernel, and shows what kernels printed there. Throws an
/// ArgumentError if a kernel met a bad index or a failed assertion.
void synchronize();

}  // namespace tilewright
