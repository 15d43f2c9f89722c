#pragma once

// Which thread of a block computes which point of a nest.

#include <vector>

#include "ir/graph.h"

namespace tilewright::cuda {

inline constexpr int kWarp = 32;

/// Each axis of the nest gets some bits of the thread's number, so no division is needed. Along the
/// last axis a thread takes a *pack* of adjacent points at a time.
struct ThreadLayout {
  struct Axis {
    ir::Node* first;   ///< Where this thread starts.
    ir::Node* stride;  ///< How far it moves in one step.
    ir::Node* bits;    ///< The bits of the thread's number that `first` depends on.
    int pack = 1;

    // If the layout is fixed:
    int64_t steps = 0;  ///< How many a thread takes.
    int64_t reach = 0;  ///< How many positions all threads cover.

    auto operator<=>(const Axis&) const = default;  // NOLINT(modernize-use-nullptr)
  };

  std::vector<Axis> axes;
  ir::Node* active;  ///< False for a thread that gets no point of a small shape.
  int replicas = 0;  ///< Threads whose numbers differ only in these bits get the same points.

  int pack() const { return axes.back().pack; }

  /// The most points that a thread gets, if the shape has small static bounds, and otherwise 0.
  int64_t points() const;
  bool is_fixed() const { return axes[0].steps > 0; }

  /// Whether it is fixed, and has a place for each point of a shape.
  bool covers(const ir::Nodes& shape) const;

  /// The layout of one value for each position along some axes, which are given as bits. Every
  /// thread that has a point at that position holds the value.
  ThreadLayout projected(unsigned kept) const;

  auto operator<=>(const ThreadLayout&) const = default;  // NOLINT(modernize-use-nullptr)
};

/// The axes along which points of a nest may write to one place, as bits.
unsigned ordered_axes(const ir::Node* nest);

/// A bound on the points of a nest.
double most_points(const ir::Node* nest);

/// A layout for nests of one shape, in which neighbouring threads touch neighbouring memory.
/// `thread` is the Index of the block's threads.
ThreadLayout coalesced_layout(const ir::Nodes& nests, ir::Node* thread);

}  // namespace tilewright::cuda
