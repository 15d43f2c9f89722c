// The checks of the options, and the public function, which runs the driver on the CPU.

#include "tilewright/cross_entropy.h"

#include <cmath>

#include "ops/cross_entropy/driver.h"
#include "ops/executor.h"
#include "ops/expect.h"

namespace tilewright::ops {

void cross_entropy::check_options(const CrossEntropyOptions& options, int64_t classes) {
  const auto check = [](const char* name, double value, bool holds, const char* rule) {
    if (!holds || !std::isfinite(value))
      throw ArgumentError(cat(name, " is ", value, ", but must be ", rule));
  };
  const double smoothing = options.label_smoothing;
  const double softcap = options.softcap.value_or(1);
  check("label_smoothing", smoothing, smoothing >= 0 && smoothing <= 1, "a number from 0 to 1");
  check("logit_scale", options.logit_scale, true, "finite");
  check("softcap", softcap, softcap > 0, "positive and finite");
  check("z_loss", options.z_loss, options.z_loss >= 0, "finite and not negative");
  if (classes < 1 || classes > INT32_MAX)
    throw ArgumentError(cat("there are ", classes, " classes, but must be from 1 to 2**31 - 1"));
}

ArgumentError cross_entropy::bad_target(int64_t row, int64_t target, int64_t classes,
                                        int64_t ignore_index) {
  return ArgumentError(cat("row ", row, ": target is ", target, ", which is outside the ", classes,
                           " classes and is not ignore_index (", ignore_index, ")"));
}

void linear_cross_entropy(const CrossEntropyBatch& batch, const MatrixProduct& multiply,
                          const TensorView& loss, const CrossEntropyGradients& gradients,
                          const CrossEntropyOptions& options) {
  const auto& [input, linear_weight, target, linear_bias, weight] = batch;
  const DType real = linear_weight.dtype == DType::Float64 ? DType::Float64 : DType::Float32;
  const std::string_view type = name_of(real);
  expect("input", input, {kAnySize, kAnySize}, "floats");
  expect("linear_weight", linear_weight, {kAnySize, input.shape[1]}, type);
  const int64_t rows = input.shape[0];
  const int64_t classes = linear_weight.shape[0];
  expect("target", target, {rows}, "integers");
  if (linear_bias) expect("linear_bias", *linear_bias, {classes}, "floats");
  if (weight) expect("weight", *weight, {classes}, "floats");
  expect("loss", loss, options.reduction == Reduction::None ? Sizes{rows} : Sizes{}, "floats");
  if (!loss.writable) throw ArgumentError("loss is read-only");

  if (gradients.input) expect_gradient("gradients.input", *gradients.input, input, type);
  if (gradients.linear_weight)
    expect_gradient("gradients.linear_weight", *gradients.linear_weight, linear_weight, type);
  if (gradients.linear_bias) {
    if (!linear_bias) throw ArgumentError("gradients.linear_bias is given, but linear_bias is not");
    expect_gradient("gradients.linear_bias", *gradients.linear_bias, *linear_bias, type);
  }
  if (gradients.upstream) expect("gradients.upstream", *gradients.upstream, {rows}, "floats");
  if (!multiply) throw ArgumentError("multiply is empty, but the head needs a matrix product");

  CpuExecutor executor(multiply);
  cross_entropy::run<CpuExecutor, TensorView>(
      executor, {input, linear_weight, linear_bias, {target, weight}, classes, real}, options, loss,
      {gradients.input, gradients.linear_weight, gradients.linear_bias, gradients.upstream});
}

}  // namespace tilewright::ops
