#include "tilewright/transducer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <random>

#include "support.h"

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

TEST_F(Transducer, KeepsToItsWindows) {
  std::array<int64_t, 6> ranges = {0, 1, 0, 1, 0, 1};
  batch.ranges = TensorView::dense(ranges.data(), DType::Int64, {1, kFrames, kColumns});
  transducer_loss(batch, costs, {}, {.delay_penalty = 1});
  EXPECT_NEAR(cost, 4 * std::log(7.0) - std::log(1 + 2 * std::cosh(1.0)), 1e-6);
  batch.ranges->shape[2] = 1;
  EXPECT_THROW(transducer_loss(batch, costs), ArgumentError);
  batch.logits.shape[2] = 1;
  transducer_loss(batch, costs);
  EXPECT_EQ(cost, INFINITY);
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

TEST_F(Transducer, ASamplesErrorNamesTheFunction) {
  frames = 4;
  EXPECT_EQ(message_of<ArgumentError>([&] { transducer_loss(batch, costs); }),
            "sample 0: logit_lengths is 4, but logits has only 3 frames\n"
            "in a call of transducer_loss");
}

// The fused joint, against the textbook recursion in float64 and its finite differences.
struct FusedJoint : testing::Test {
  static constexpr int kSamples = 2, kFrames = 4, kColumns = 3, kUnits = 5, kClasses = 6;
  static constexpr int kCellBytes = (kUnits + kClasses) * sizeof(double);
  using Network = std::array<std::vector<double>, 4>;  // encoder, predictor, weight and bias

  Network network = filled([random = std::mt19937(1)]() mutable { return random() / 0x1p31 - 1; });
  Network gradients = filled([] { return 1.0; });  // not zeros, since they are added to
  std::vector<int64_t> targets = {1, 4, 2, -1}, frames = {4, 3}, labels = {2, 1};
  std::vector<double> costs = {0, 0};
  JointBatch batch = {views_of(network), view_of(targets, {2, 2}), view_of(frames),
                      view_of(labels)};
  int64_t most_rows = 0;

  static Network filled(auto next) {
    Network values = {std::vector<double>(kSamples * kFrames * kUnits),
                      std::vector<double>(kSamples * kColumns * kUnits),
                      std::vector<double>(kClasses * kUnits), std::vector<double>(kClasses)};
    for (auto& tensor : values) std::generate(tensor.begin(), tensor.end(), std::ref(next));
    return values;
  }

  static JointTensors views_of(Network& values) {
    return {view_of(values[0], {kSamples, kFrames, kUnits}),
            view_of(values[1], {kSamples, kColumns, kUnits}),
            view_of(values[2], {kClasses, kUnits}), view_of(values[3])};
  }

  void run(const JointOptions& options) {
    const auto at = [](const TensorView& matrix, int64_t i, int64_t j) -> double& {
      return static_cast<double*>(matrix.data)[i * matrix.strides[0] + j * matrix.strides[1]];
    };
    const auto multiply = [&](const TensorView& a, const TensorView& b, const TensorView& c,
                              bool accumulate) {
      if (!accumulate) most_rows = std::max(most_rows, c.shape[0]);
      for (int64_t i = 0; i < c.shape[0]; ++i) {
        for (int64_t j = 0; j < c.shape[1]; ++j) {
          if (!accumulate) at(c, i, j) = 0;
          for (int64_t k = 0; k < a.shape[1]; ++k) at(c, i, j) += at(a, i, k) * at(b, k, j);
        }
      }
    };
    transducer_joint_loss(batch, multiply, view_of(costs), views_of(gradients), options);
  }

  double probability(int sample, int t, int u, int64_t token) const {
    const auto& [encoder, predictor, weight, bias] = network;
    std::vector<double> odds = bias;
    for (int k = 0; k < kClasses; ++k) {
      for (int h = 0; h < kUnits; ++h) {
        odds[k] +=
            weight[k * kUnits + h] * std::tanh(encoder[(sample * kFrames + t) * kUnits + h] +
                                               predictor[(sample * kColumns + u) * kUnits + h]);
      }
      odds[k] = std::exp(odds[k]);
    }
    return odds[token] / std::accumulate(odds.begin(), odds.end(), 0.0);
  }

  double expected_cost(int sample) const {
    double alpha[kFrames + 1][kColumns + 1] = {{1}};
    for (int t = 0; t < frames[sample]; ++t) {
      for (int u = 0; u <= labels[sample]; ++u) {
        alpha[t + 1][u] += alpha[t][u] * probability(sample, t, u, kClasses - 1);
        if (u < labels[sample])
          alpha[t][u + 1] += alpha[t][u] * probability(sample, t, u, targets[2 * sample + u]);
      }
    }
    return -std::log(alpha[frames[sample]][labels[sample]]);
  }
};

TEST_F(FusedJoint, GivesTheCostsAndAddsTheirGradients) {
  run({.activation = JointActivation::Tanh, .workspace = 5 * kCellBytes});
  EXPECT_EQ(most_rows, 5);  // so blocks end in the middle of frames, and of the second sample
  for (int sample = 0; sample < kSamples; ++sample)
    EXPECT_NEAR(costs[sample], expected_cost(sample), 1e-13);
  constexpr double kStep = 1e-5;
  for (size_t tensor = 0; tensor < network.size(); ++tensor) {
    for (size_t i = 0; i < network[tensor].size(); ++i) {
      const double value = network[tensor][i];
      const auto total_at = [&](double x) {
        network[tensor][i] = x;
        return expected_cost(0) + expected_cost(1);
      };
      const double slope = (total_at(value + kStep) - total_at(value - kStep)) / (2 * kStep);
      network[tensor][i] = value;
      EXPECT_NEAR(gradients[tensor][i], 1 + slope, 1e-8) << "tensor " << tensor << ", index " << i;
    }
  }
}

TEST_F(FusedJoint, RefusesBadInputBeforeWritingAnything) {
  const auto error = [&](const JointOptions& options) {
    return message_of<ArgumentError>([&] { run(options); });
  };
  EXPECT_CONTAINS(error({.workspace = kCellBytes - 1}), "but one cell needs 88");
  EXPECT_CONTAINS(error({.dropout = 2}), "dropout is 2");
  EXPECT_CONTAINS(error({.loss = {.fused_log_softmax = false}}), "needs fused_log_softmax");
  EXPECT_CONTAINS(error({.loss = {.blank = 2}}), "the blank\nin a call of transducer_joint_loss");
  batch.network.weight.device = 0;
  EXPECT_CONTAINS(error({}), "weight is on a GPU");
  batch.network.weight = views_of(gradients).weight;
  EXPECT_CONTAINS(error({}), "gradients.weight overlaps");
  batch.network.weight.data = nullptr;
  EXPECT_CONTAINS(error({}), "weight has elements but no memory");
  batch.network = views_of(network);
  batch.network.weight.dtype = DType::Float32;
  EXPECT_CONTAINS(error({}), "weight is float32 (6, 5), but must be float64");
  EXPECT_EQ(costs, (std::vector<double>{0, 0}));
  EXPECT_EQ(gradients, filled([] { return 1.0; }));
}

}  // namespace
}  // namespace tilewright::ops
