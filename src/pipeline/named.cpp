#include "pipeline/named.h"

#include <algorithm>
#include <array>
#include <deque>
#include <utility>

#include "pipeline/decode.h"
#include "support/interrupt.h"
#include "support/text.h"

namespace tilewright::pipeline {
namespace {

using enum Action::Kind;

struct Dimensions {
  int ranks;
  int microbatches;
  int chunks;
};

/// Builds one rank's row. Each stage takes its microbatches in order, so the caller gives only a
/// stage and a kind. Actions past the last microbatch are dropped, so a construction that needs
/// many microbatches also works for few: dropping whole microbatches cannot cause a deadlock.
class RowWriter {
 public:
  RowWriter(Dimensions size, std::vector<int> stages)
      : microbatches_(size.microbatches), stages_(std::move(stages)) {
    row_.reserve(3 * stages_.size() * microbatches_);
  }

  /// Returns false if the action was dropped.
  bool add(int chunk, Kind kind) {
    poll_interrupt(steps_++);
    int microbatch = 0;
    if (kind == Weight) {
      const auto oldest = std::ranges::find(pending_, chunk, &PendingWeight::chunk);
      microbatch = oldest->microbatch;
      pending_.erase(oldest);
    } else {
      microbatch = kind == Forward ? forwards_[chunk]++ : backwards_[chunk]++;
    }
    if (kind == Input) pending_.push_back({chunk, microbatch});
    if (microbatch < microbatches_) row_.push_back(act(stages_[chunk], kind, microbatch));
    return microbatch < microbatches_;
  }

  void repeat(int times, std::initializer_list<std::pair<int, Kind>> steps) {
    for (int time = 0; time < times; ++time) {
      for (const auto& [chunk, kind] : steps) add(chunk, kind);
    }
  }

  void overlap(int forward_chunk, int backward_chunk) {
    const bool kept = add(forward_chunk, Forward);
    if (add(backward_chunk, Backward) && kept) row_.back().joined = true;
  }

  /// Adds the weight gradient that has waited longest, if there is one.
  void add_oldest_weight() {
    if (!pending_.empty()) add(pending_.front().chunk, Weight);
  }

  int forwards(int chunk) const { return forwards_[chunk]; }
  int waiting(int chunk) const {
    return std::ranges::count(pending_, chunk, &PendingWeight::chunk);
  }
  Row finish() { return std::move(row_); }

 private:
  struct PendingWeight {
    int chunk;
    int microbatch;
  };

  int microbatches_;
  std::vector<int> stages_;
  std::vector<int> forwards_ = std::vector<int>(stages_.size());
  std::vector<int> backwards_ = forwards_;
  std::deque<PendingWeight> pending_;  ///< Oldest first.
  Row row_;
  uint64_t steps_ = 0;
};

Row gpipe(Dimensions size, int rank) {
  Row row;
  for (int i = 0; i < size.microbatches; ++i) row.push_back(act(rank, Forward, i));
  for (int i = size.microbatches; i-- > 0;) row.push_back(act(rank, Backward, i));
  return row;
}

Row one_forward_one_backward(Dimensions size, int rank) {
  RowWriter row(size, {rank});
  row.repeat(size.ranks - 1 - rank, {{0, Forward}});
  row.repeat(size.microbatches, {{0, Forward}, {0, Backward}});
  return row.finish();
}

/// Microbatches pass through the chunks in groups. The groups are PyTorch's if PyTorch accepts the
/// counts, and otherwise their sizes differ by one.
Row interleaved(Dimensions size, int rank) {
  const auto [p, m, v] = size;
  const int groups = std::max(1, m / p);
  std::vector<int> chunks;  // the chunk of each forward; backwards visit the chunks in reverse
  for (int group = 0; group < groups; ++group) {
    const int members = m / groups + (group < m % groups);
    for (int chunk = 0; chunk < v; ++chunk) chunks.insert(chunks.end(), members, chunk);
  }
  std::vector<int> stages(v);
  for (int chunk = 0; chunk < v; ++chunk) stages[chunk] = chunk * p + rank;

  RowWriter row(size, stages);
  const int largest = (m + groups - 1) / groups;
  const int warm_up = std::min(m * v, 2 * (p - 1 - rank) + (v - 1) * largest);
  for (int step = 0; step < m * v + warm_up; ++step) {
    if (step < m * v) row.add(chunks[step], Forward);
    if (step >= warm_up) row.add(v - 1 - chunks[step - warm_up], Backward);
  }
  return row.finish();
}

template <int kDepth>
Row zero_bubble(Dimensions size, int rank) {
  RowWriter row(size, {rank});
  row.repeat(kDepth * (size.ranks - 1 - rank), {{0, Forward}});
  for (int i = 0; i < size.microbatches; ++i) {
    row.repeat(1, {{0, Forward}, {0, Input}});
    if (i >= kDepth * rank) row.add(0, Weight);
  }
  row.repeat(row.waiting(0), {{0, Weight}});
  return row.finish();
}

// The two chunks of a V: on the way down the ranks, and on the way back.
constexpr int kDown = 0;
constexpr int kUp = 1;

Row zero_bubble_v(Dimensions size, int r) {
  const int p = size.ranks;
  const int m = std::max(size.microbatches, 2 * p - 1);
  RowWriter row(size, {r, 2 * p - 1 - r});
  row.repeat(2 * (p - r) - 1, {{kDown, Forward}});
  row.repeat(r, {{kUp, Forward}, {kDown, Forward}});
  row.repeat(p - r, {{kUp, Forward}, {kUp, Input}, {kUp, Weight}});
  row.repeat(m - row.forwards(kUp), {{kDown, Forward},
                                     {kDown, Input},
                                     {kDown, Weight},
                                     {kUp, Forward},
                                     {kUp, Input},
                                     {kUp, Weight}});
  row.repeat(r, {{kDown, Input}, {kUp, Input}});
  row.repeat(p - r, {{kDown, Input}, {kDown, Weight}});
  row.repeat(row.waiting(kUp), {{kUp, Weight}});
  row.repeat(row.waiting(kDown), {{kDown, Weight}});
  return row.finish();
}

Row dualpipe_v(Dimensions size, int r) {
  const int p = size.ranks;
  const int m = std::max(size.microbatches, 2 * p);
  const int q = p - 1 - r;
  RowWriter row(size, {r, 2 * p - 1 - r});
  row.repeat(2 * q, {{kDown, Forward}});
  row.repeat(r + 1, {{kDown, Forward}, {kUp, Forward}});
  row.repeat(q, {{kUp, Input}, {kUp, Weight}, {kUp, Forward}});
  for (int i = 0; i < m - 2 * p + r + 1; ++i) {
    if (i == 0 && q == 0) {
      row.repeat(1, {{kDown, Forward}, {kUp, Backward}});
    } else {
      row.overlap(kDown, kUp);
    }
    row.overlap(kUp, kDown);
  }
  for (int i = 0; i < q; ++i) {
    row.add(kUp, Backward);
    row.overlap(kUp, kDown);
  }
  for (int i = 0; i < 2 * (r + 1); ++i) row.add(i % 2 ? kDown : kUp, i <= r ? Backward : Input);
  for (int i = 0; i < q; ++i) {
    row.add_oldest_weight();
    row.add(kDown, Input);
  }
  for (int i = 0; i <= r; ++i) row.add_oldest_weight();
  return row.finish();
}

template <Row (*kRow)(Dimensions, int)>
Rows each_rank(Dimensions size) {
  Rows rows;
  for (int rank = 0; rank < size.ranks; ++rank) {
    poll_interrupt();
    rows.push_back(kRow(size, rank));
  }
  return rows;
}

struct Construction {
  std::string_view name;
  int chunks;  ///< 0 for any number.
  Rows (*rows)(Dimensions);
};

constexpr std::array<Construction, 9> kConstructions = {{
    {"gpipe", 1, each_rank<gpipe>},
    {"1f1b", 1, each_rank<one_forward_one_backward>},
    {"interleaved", 0, each_rank<interleaved>},
    {"zb-h1", 1, each_rank<zero_bubble<1>>},
    {"zb-h2", 1, each_rank<zero_bubble<2>>},
    {"zb-v", 2, each_rank<zero_bubble_v>},
    {"v-half", 2, [](Dimensions size) { return v_half(size.ranks, size.microbatches); }},
    {"v-min", 2, [](Dimensions size) { return v_min(size.ranks, size.microbatches); }},
    {"dualpipe-v", 2, each_rank<dualpipe_v>},
}};

/// Papers and frameworks spell these in many ways: ZB-H1, zb_h1, ZBH1.
const Construction& construction(std::string_view name) {
  const auto bare = [](std::string_view spelling) {
    std::string letters = upper_case(spelling);
    std::erase_if(letters, [](char c) { return c == '-' || c == '_' || c == ' '; });
    return letters;
  };
  for (const Construction& known : kConstructions) {
    if (bare(known.name) == bare(name)) return known;
  }
  throw ScheduleError(
      cat("there is no schedule named ", excerpt(name), "; the names are ", join(names(), ", ")));
}

}  // namespace

std::span<const std::string_view> names() {
  static constexpr auto kNames = [] {
    std::array<std::string_view, kConstructions.size()> found;
    std::ranges::transform(kConstructions, found.begin(), &Construction::name);
    return found;
  }();
  return kNames;
}

bool has_chunks(std::string_view name, int chunks) {
  const int fixed = construction(name).chunks;
  return fixed == 0 || fixed == chunks;
}

Schedule build(std::string_view name, int64_t ranks, int64_t microbatches,
               std::optional<int64_t> chunks) {
  const Construction& chosen = construction(name);
  const int64_t count = chunks.value_or(chosen.chunks == 0 ? 2 : chosen.chunks);
  require_size(ranks, count, microbatches, kMaxPasses);
  const Dimensions size{static_cast<int>(ranks), static_cast<int>(microbatches),
                        static_cast<int>(count)};
  if (!has_chunks(name, size.chunks)) {
    throw ScheduleError(cat("chunks is ", count, ", but ", chosen.name, " always has ",
                            chosen.chunks, "; only interleaved has a choice"));
  }
  const auto place = chosen.chunks == 2 ? zigzag_placement : looped_placement;
  return Plan::unchecked({.name = std::string(chosen.name),
                          .shape = {size.ranks, size.microbatches, place(size.ranks, size.chunks)},
                          .rows = chosen.rows(size)});
}

}  // namespace tilewright::pipeline
