// The public functions: they check their arguments, and run the drivers on the CPU.

#include "tilewright/transducer.h"

#include "ops/executor.h"
#include "ops/expect.h"
#include "ops/transducer/joint_driver.h"

namespace tilewright::ops {
namespace {

using CpuLattice = transducer::LatticeDriver<CpuExecutor>;

CpuLattice::Transcripts checked_transcripts(const auto& batch, int64_t samples) {
  expect("targets", batch.targets, {samples, kAnySize}, "integers");
  expect("logit_lengths", batch.logit_lengths, {samples}, "integers");
  expect("target_lengths", batch.target_lengths, {samples}, "integers");
  return {batch.targets, batch.logit_lengths, batch.target_lengths};
}

/// `shape` is that of the logits of whole frames.
CpuLattice new_lattice(const char* caller, const Sizes& shape,
                       const std::optional<TensorView>& ranges, DType dtype,
                       const TransducerOptions& options, const MatrixProduct& multiply = {}) {
  if (ranges) expect("ranges", *ranges, {shape[0], shape[1], kAnySize}, "integers");
  const int64_t widest = ranges ? ranges->shape[2] : shape[2];
  if (ranges && widest == 0) throw ArgumentError("ranges is empty, but a window needs a column");
  CpuExecutor executor(multiply);
  const auto saved = transducer::allocate_lattice(
      executor, {shape[0], shape[1], shape[2]}, widest, arithmetic_type(dtype),
      std::ssize(options.durations), std::ssize(options.big_blank_durations),
      options.fused_log_softmax);
  return {std::move(executor), caller, options, shape[3], saved, ranges};
}

CpuLattice new_lattice(const char* caller, const TransducerBatch& batch,
                       const TransducerOptions& options) {
  Sizes shape = shape_of(batch.logits);
  if (batch.ranges) {
    expect("ranges", *batch.ranges, {shape[0], shape[1], shape[2]}, "integers");
    shape[2] = batch.targets.shape[1] + 1;
  }
  return new_lattice(caller, shape, batch.ranges, batch.logits.dtype, options);
}

/// The gradient of the sum of the costs with respect to each cost.
TensorView ones(int64_t samples) {
  static constexpr float kOne = 1;
  TensorView view = TensorView::dense(&kOne, DType::Float32, {samples});
  view.strides[0] = 0;
  return view;
}

void check_joint_options(const JointOptions& options) {
  for (const auto& [name, value] :
       {std::pair("dropout", options.dropout), std::pair("skip_below", options.skip_below)}) {
    if (!(value >= 0 && value <= 1))
      throw ArgumentError(cat(name, " is ", value, ", but must be a number from 0 to 1"));
  }
  if (!options.loss.fused_log_softmax) throw ArgumentError("the joint needs fused_log_softmax");
}

}  // namespace

void transducer_loss(const TransducerBatch& batch, const TensorView& costs,
                     const std::optional<TensorView>& gradient, const TransducerOptions& options) {
  expect("logits", batch.logits, Sizes(4, kAnySize), "floats");
  const Sizes shape = shape_of(batch.logits);
  const auto transcripts = checked_transcripts(batch, shape[0]);
  expect("costs", costs, {shape[0]}, "floats");
  if (gradient) expect("gradient", *gradient, shape, "floats");
  CpuLattice lattice = new_lattice("transducer_loss", batch, options);
  lattice.forward(batch.logits, transcripts, costs, {});
  if (gradient) lattice.backward(batch.logits, ones(shape[0]), *gradient);
}

void transducer_align(const TransducerBatch& batch, const TensorView& frames,
                      const TensorView& scores, const TransducerOptions& options) {
  expect("logits", batch.logits, Sizes(4, kAnySize), "floats");
  const Sizes shape = shape_of(batch.logits);
  const auto transcripts = checked_transcripts(batch, shape[0]);
  expect("frames", frames, shape_of(batch.targets), "integers");
  if (size_of(frames.dtype) < 4)
    throw ArgumentError(cat("frames is ", name_of(frames.dtype), ", but must be int32 or int64"));
  expect("scores", scores, {shape[0]}, "floats");
  new_lattice("transducer_align", batch, options)
      .forward(batch.logits, transcripts, scores, frames);
}

void transducer_joint_loss(const JointBatch& batch, const MatrixProduct& multiply,
                           const TensorView& costs, const std::optional<JointTensors>& gradients,
                           const JointOptions& options) {
  const auto& [encoder, predictor, weight, bias] = batch.network;
  const DType real = arithmetic_type(is_float(encoder.dtype) ? encoder.dtype : DType::Float32);
  const std::string_view type = name_of(real);
  expect("encoder", encoder, Sizes(3, kAnySize), type);
  expect("predictor", predictor, {encoder.shape[0], kAnySize, encoder.shape[2]}, type);
  expect("weight", weight, {kAnySize, encoder.shape[2]}, type);
  const Sizes shape = {encoder.shape[0], encoder.shape[1], predictor.shape[1], weight.shape[0]};
  expect("bias", bias, {shape[3]}, type);
  const auto transcripts = checked_transcripts(batch, shape[0]);
  expect("costs", costs, {shape[0]}, "floats");
  if (gradients) {
    expect_gradient("gradients.encoder", gradients->encoder, encoder, type);
    expect_gradient("gradients.predictor", gradients->predictor, predictor, type);
    expect_gradient("gradients.weight", gradients->weight, weight, type);
    expect_gradient("gradients.bias", gradients->bias, bias, type);
  }
  check_joint_options(options);
  if (!multiply) throw ArgumentError("multiply is empty, but the joint needs a matrix product");

  CpuLattice lattice =
      new_lattice("transducer_joint_loss", shape, batch.ranges, real, options.loss, multiply);
  transducer::JointDriver<CpuExecutor> joint(
      lattice, {encoder, predictor, options.activation, options.dropout, options.seed}, weight,
      bias, options.workspace);
  joint.forward(transcripts, costs, {});
  if (!gradients) return;
  joint.backward(ones(shape[0]), options.skip_below, gradients->encoder, gradients->predictor,
                 gradients->weight, gradients->bias);
}

}  // namespace tilewright::ops
