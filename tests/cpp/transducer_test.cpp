#include "tilewright/transducer.h"

#include <gtest/gtest.h>

#include <cmath>

#include "tilewright/error.h"

namespace tilewright::ops {
namespace {

// One sample of constant logits, so each of its paths is as likely as the others.
struct Transducer : testing::Test {
  static constexpr int kFrames = 3, kColumns = 2, kClasses = 7;

  std::vector<float> logits = std::vector<float>(kFrames * kColumns * kClasses);
  int64_t label = 0, frames = kFrames, labels = 1;
  float cost = 0;
  TransducerBatch batch = {
      shaped_as_logits(logits), TensorView::dense(&label, DType::Int64, {1, 1}),
      TensorView::dense(&frames, DType::Int64, {1}), TensorView::dense(&labels, DType::Int64, {1})};
  TensorView costs = TensorView::dense(&cost, DType::Float32, {1});

  static TensorView shaped_as_logits(std::vector<float>& data) {
    return TensorView::dense(data.data(), DType::Float32, {1, kFrames, kColumns, kClasses});
  }
};

TEST_F(Transducer, HasTheClosedFormAndItsGradient) {
  std::vector<float> gradient(logits.size());
  transducer_loss(batch, costs, shaped_as_logits(gradient));
  EXPECT_NEAR(cost, 4 * std::log(7.0) - std::log(3.0), 1e-6);
  EXPECT_NEAR(gradient[0], 1.0 / 7 - 1.0 / 3, 1e-6);  // one of three paths emits at once
  EXPECT_NEAR(gradient.back(), 1.0 / 7 - 1, 1e-6);
}

// The value is that of test_case_fixed_case_act_label in NVIDIA's NeMo (Apache-2.0).
TEST_F(Transducer, TakesDurations) {
  transducer_loss(batch, costs, {}, {.durations = {0, 1, 2}, .sigma = 0.05});
  EXPECT_NEAR(cost, 4.155739, 2e-6);
}

TEST_F(Transducer, AlignsALabelWhereItIsLikeliest) {
  logits[1 * kColumns * kClasses] = 1;
  int64_t frame = -1;
  transducer_align(batch, TensorView::dense(&frame, DType::Int64, {1, 1}), costs);
  EXPECT_EQ(frame, 1);
  EXPECT_NEAR(cost, 1 - std::log(6 + std::exp(1.0)) - 3 * std::log(7.0), 1e-6);
}

TEST_F(Transducer, RefusesBadInput) {
  EXPECT_THROW(transducer_loss(batch, costs, {}, {.blank = 0}), ArgumentError);
  EXPECT_THROW(transducer_loss(batch, costs, costs), ArgumentError);
  int8_t frame = 0;
  EXPECT_THROW(transducer_align(batch, TensorView::dense(&frame, DType::Int8, {1, 1}), costs),
               ArgumentError);
  batch.targets.shape[0] = 2;
  EXPECT_THROW(transducer_loss(batch, costs), ArgumentError);
}

}  // namespace
}  // namespace tilewright::ops
