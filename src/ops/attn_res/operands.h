#pragma once

// The sources and the queries, which the mixing kernels loop over.

#include "tokens.h"

namespace tilewright::ops::residuals {

/// Two lists of sources, seen as one. A list has a single element type, but under autocast the
/// sources have two.
class Sources {
 public:
  Sources(const TensorList& first, const std::optional<TensorList>& second) : lists_{first} {
    if (second) lists_.push_back(*second);
  }

  Tile count() const {
    return lists_.size() == 1 ? lists_[0].size() : lists_[0].size() + lists_[1].size();
  }

  void expect_rows(const std::string& prefix, const Tokens& tokens, const Sources& model) const {
    expect_together("others and dothers", lists_.size() > 1, model.lists_.size() > 1);
    for (size_t i = 0; i < lists_.size(); ++i)
      tokens.expect_rows(prefix + (i == 0 ? "sources" : "others"), lists_[i],
                         model.lists_[i].size());
  }

  /// A source's index among all sources, its list, and its index in that list.
  struct Position {
    Tile number;
    size_t list;
    Tile member;
  };

  Tensor operator[](const Position& place) const { return lists_[place.list][place.member]; }

  /// Runs `body` on each source's vector for one token, in order, after the first `skipped`.
  void for_each(const Token& token, const std::function<void(const Position&, Tile)>& body,
                int skipped = 0) const {
    for (size_t list = 0; list < lists_.size(); ++list) {
      range(list == 0 ? skipped : 0, lists_[list].size(), 1, [&](const Tile& member) {
        const Position place = {list == 0 ? member : lists_[0].size() + member, list, member};
        body(place, load((*this)[place], token.row()));
      });
    }
  }

  /// One token's weighted sum of the sources. `weights` has an entry for each source.
  Tile mix(const Token& token, const Tile& weights) const {
    Variable total(weights(0) * load(lists_[0][0], token.row()));
    for_each(
        token, [&](const Position& i, const Tile& source) { total += weights(i.number) * source; },
        1);
    return total;
  }

 private:
  std::vector<TensorList> lists_;
};

/// The rows of an (s, d) tensor. One query is the common case, and gets code without a loop.
class Queries {
 public:
  Queries(const Tensor& rows, const Tokens& tokens, bool normed)
      : rows_(rows), columns_(tokens.columns()), single_(specialize(rows.shape(0) == 1)) {
    expect_shape("queries", rows, {count(), tokens.width()});
    if (normed && !single_) throw ArgumentError("a gain needs exactly one query");
  }

  bool single() const { return single_; }
  Tile count() const { return single_ ? Tile(1) : rows_.shape(0); }
  Tile operator[](const Tile& number) const { return rows_(number, columns_); }
  void for_each(const std::function<void(Tile)>& body) const {
    single_ ? body(0) : range(count(), body);
  }

 private:
  Tensor rows_;
  Span columns_;
  bool single_;
};

}  // namespace tilewright::ops::residuals
