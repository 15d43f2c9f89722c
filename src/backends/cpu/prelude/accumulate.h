// The private sums of `accumulate`. Groups of iterations run in waves. Each group keeps a list of
// its terms, or a copy of the target once that is smaller. After a wave, threads share the target
// by stripes, and add each group's part to the totals in the order of the groups. So no bit depends
// on the threads, and only the pages that get a term are ever touched.

/// Sums for a target of type S. A group's copy is of type P.
template <class S, class P>
class Sums {
  using Term = Value<S>;
  using Total = Choice<is_real<Term>, f64, i64>;

  static constexpr int N = VECTOR_BYTES / sizeof(Total);
  static constexpr i64 kPage = 64;  // elements
  static constexpr i64 kStripe = 64 * kPage;
  static constexpr i64 kWaveBytes = 8 << 20;
  // Adding -0.0 changes nothing, while adding 0.0 would change -0.0.
  static constexpr f64 kNothing = -0.0;

  /// Terms for neighbouring elements of one stripe. They follow it in the list.
  struct Run {
    i64 position;
    u32 count;
    u32 next;  ///< The same owner's next run, in words from the start of the list, or 0.

    Term* terms() { return reinterpret_cast<Term*>(this + 1); }
    i64 words() const { return 2 + (count * sizeof(Term) + 7) / 8; }
  };

 public:
  /// The terms of one group.
  class alignas(64) Part {
   public:
    INLINE void add(i64 offset, Term x) {
      if (copy_)
        copy_[offset] += x;
      else
        append(offset, &x, 1);
    }

    template <class V>
    INLINE void add(i64 offset, V x, u32 live) {
      if (!copy_) {
        if (live != kAllLanes<lanes<V>> || offset != next_ || offset + lanes < V >> limit_)
          return append_lanes(offset, x, live);
        Run* run = run_at(last_);
        store(run->terms() + run->count, x);
        run->count += lanes<V>;
        next_ += lanes<V>;
        return;
      }
      P* to = copy_ + offset;
      if (live == kAllLanes<lanes<V>>)
        store(to, load<lanes<V>>(to) + convert<P>(x));
      else
        store(to, load<lanes<V>>(to, live) + convert<P>(x), live);
    }

   private:
    friend Sums;

    Run* run_at(i64 word) const { return reinterpret_cast<Run*>(list_ + word); }

    // The list starts with the first and the last run of each owner.
    i64& first_of(i64 owner) const { return list_[2 * owner]; }
    i64& last_of(i64 owner) const { return list_[2 * owner + 1]; }
    i64 end() const { return last_ ? last_ + run_at(last_)->words() : 2 * sums_->owners_; }

    template <class V>
    __attribute__((noinline)) void append_lanes(i64 offset, V x, u32 live) {
      Term terms[lanes<V>];
      store(terms, x);
      if ((live & (live + 1)) == 0) return append(offset, terms, __builtin_popcount(live));
      for_lanes(live, [&](int lane) { append(offset + lane, terms + lane, 1); });
    }

    __attribute__((noinline)) void append(i64 offset, const Term* terms, i64 count) {
      for (i64 done = 0, taken; done < count; done += taken) {
        if (!copy_ && end() + 2 + count > capacity_ && !grow()) return;
        if (copy_) return add_terms(copy_ + offset + done, terms + done, count - done);
        const i64 position = offset + done - sums_->lowest_;
        if (!last_ || offset + done != next_ || position % kStripe == 0) start_run(position);
        Run* run = run_at(last_);
        const i64 room = (capacity_ - last_ - 2) * (8 / sizeof(Term)) - run->count;
        limit_ = offset + done + lesser(room, kStripe - position % kStripe);
        taken = lesser(count - done, limit_ - offset - done);
        next_ = offset + done + taken;
        __builtin_memcpy(run->terms() + run->count, terms + done, taken * sizeof(Term));
        run->count += taken;
      }
    }

    void start_run(i64 position) {
      const i64 owner = position / kStripe & (sums_->owners_ - 1);
      const bool is_first = last_ == 0;
      last_ = end();
      if (is_first) fill(list_, last_, 0);
      *run_at(last_) = {position, 0, 0};
      if (first_of(owner))
        run_at(last_of(owner))->next = last_;
      else
        first_of(owner) = last_;
      last_of(owner) = last_;
    }

    /// Makes more room in the list, or replaces it by a copy. When that happens depends only on the
    /// group's own terms.
    bool grow() {
      const i64 start = 2 * sums_->owners_;
      const i64 room = greater<i64>(2 * (capacity_ - start), 512);
      if (room * 8 > lesser<i64>(sums_->size_ * sizeof(P), i64{1} << 33)) return switch_to_copy();
      if (start + room > allocated_) {
        void* larger = __builtin_realloc(list_, (start + room) * 8);
        if (!larger) return !(failed_ = true);
        list_ = static_cast<i64*>(larger);
        allocated_ = start + room;
      }
      capacity_ = start + room;
      return true;
    }

    bool switch_to_copy() {
      if (!own_copy_) own_copy_ = static_cast<P*>(__builtin_malloc(sums_->size_ * sizeof(P)));
      if (!own_copy_) return !(failed_ = true);
      use_copy(own_copy_);
      for (i64 word = 2 * sums_->owners_; word <= last_; word += run_at(word)->words())
        add_terms(own_copy_ + run_at(word)->position, run_at(word)->terms(), run_at(word)->count);
      return true;
    }

    void use_copy(P* memory) {
      fill(memory, sums_->size_, P(kNothing));
      copy_ = memory - sums_->lowest_;
    }

    P* copy_;  ///< To be indexed by offsets in the target. It is null while there is a list.
    P* own_copy_;
    const Sums* sums_;
    i64* list_;
    i64 last_, capacity_, allocated_;  // in words
    i64 next_, limit_;                 ///< The offsets with which the last run may go on.
    bool failed_;
  };

  /// The target's offsets from `lowest` to `highest` may get terms.
  Sums(Worker* worker, int slot, S* target, i64 lowest, i64 highest)
      : worker_(worker),
        slot_(slot),
        target_(target),
        lowest_(lowest),
        size_(highest + 1 - lowest) {
    while (owners_ < worker->threads && owners_ * kStripe < size_) owners_ *= 2;
    stripes_per_owner_ = size_ / kStripe / owners_ + 1;
  }

  ~Sums() { free_parts(); }

  i64 longest_wave() const {
    return greater<i64>(kWaveBytes / sizeof(P) / (size_ + 1), worker_->threads);
  }

  bool allocate(i64 wave) {
    const i64 totals = owners_ * stripes_per_owner_ * kStripe;
    const i64 pages = totals / kPage;
    const i64 copies = starts_as_copy() ? wave * copy_stride() : 0;
    char* next = scratch<char>(worker_, slot_,
                               wave * sizeof(Part) + (pages + 8 * owners_) * sizeof(i64) +
                                   totals * sizeof(Total) + copies * sizeof(P));
    if (!next) return false;
    const auto take = [&]<class T>(T*& array, i64 count) {
      array = reinterpret_cast<T*>(next);
      next += count * sizeof(T);
    };
    take(parts_, wave_ = wave), take(pages_, pages), take(pages_used_, 8 * owners_);
    __builtin_memset(parts_, 0, next - reinterpret_cast<char*>(parts_));
    take(totals_, totals), take(copies_, copies);
    return true;
  }

  /// Empty sums for one group of the wave.
  Part* open(i64 number) {
    Part& part = parts_[number];
    part.sums_ = this;
    part.copy_ = nullptr;
    part.last_ = part.capacity_ = part.next_ = part.limit_ = 0;
    if (starts_as_copy()) part.use_copy(copies_ + number * copy_stride());
    return &part;
  }

  /// Adds the first `count` parts to the totals.
  bool merge(i64 count) {
    f64 work = 0;
    for (i64 i = 0; i < count; ++i) {
      if (parts_[i].failed_) return fail();
      work += 4.0 * (parts_[i].copy_ ? size_ : 2 * parts_[i].last_);
    }
    return parallel(worker_, owners_, work, [=, this](Worker*, i64 begin, i64 end) {
      for (i64 owner = begin; owner < end; ++owner) {
        for (i64 i = 0; i < count; ++i) merge(parts_[i], owner);
      }
    });
  }

  /// Adds the totals to the target.
  bool finish() {
    f64 work = 0;
    for (i64 owner = 0; owner < owners_; ++owner) work += 8.0 * kPage * pages_used_[8 * owner];
    return parallel(worker_, (size_ + kPage - 1) / kPage, work,
                    [this](Worker*, i64 begin, i64 end) {
                      for (i64 page = begin; page < end; ++page) {
                        if (pages_[page])
                          finish_page(target_ + lowest_ + page * kPage, pages_[page]);
                      }
                    });
  }

 private:
  bool starts_as_copy() const { return sizeof(P) < sizeof(Total) || size_ <= kStripe; }
  i64 copy_stride() const { return (size_ + kPage) / kPage * kPage; }

  void free_parts() {
    for (; wave_ > 0; --wave_) {
      __builtin_free(parts_[wave_ - 1].list_);
      __builtin_free(parts_[wave_ - 1].own_copy_);
    }
  }

  /// The runtime reports that it cannot find this much memory.
  bool fail() {
    free_parts();
    return worker_->grow(worker_, slot_, __INT64_MAX__);
  }

  template <class To, class From>
  static INLINE void add_terms(To* to, const From* from, i64 count) {
    i64 i = 0;
    for (; i + N <= count; i += N) store(to + i, load<N>(to + i) + convert<To>(load<N>(from + i)));
    for (; i < count; ++i) to[i] += from[i];
  }

  /// An owner's pages lie side by side, in the order in which they get their first term.
  template <class From>
  void add_to_totals(i64 owner, i64 position, const From* terms, i64 count) {
    for (i64 taken; count > 0; position += taken, terms += taken, count -= taken) {
      Total*& page = pages_[position / kPage];
      if (!page) {
        page = totals_ + owner * stripes_per_owner_ * kStripe + pages_used_[8 * owner]++ * kPage;
        for (int i = 0; i < kPage; i += N) store(page + i, splat<N>(Total(kNothing)));
      }
      taken = lesser(count, kPage - position % kPage);
      add_terms(page + position % kPage, terms, taken);
    }
  }

  void merge(const Part& part, i64 owner) {
    if (!part.copy_) {
      for (i64 word = part.last_ ? part.first_of(owner) : 0; word; word = part.run_at(word)->next) {
        Run* run = part.run_at(word);
        add_to_totals(owner, run->position, run->terms(), run->count);
      }
      return;
    }
    for (i64 at = owner * kStripe; at < size_; at += owners_ * kStripe)
      add_to_totals(owner, at, part.copy_ + lowest_ + at, lesser(size_ - at, kStripe));
  }

  /// An element without terms is not touched, since it may lie between those of a strided target.
  static void finish_page(S* to, const Total* totals) {
    for (int i = 0; i < kPage; i += N) {
      const auto total = load<N>(totals + i);
      const u32 live = bits_of(convert<i32>(as<Vec<i64, N>>(total) != as<i64>(Total(kNothing))));
      const auto sum = convert<Total>(load<N>(to + i, live)) + total;
      if constexpr (is_half<S>)
        store(to + i, round_to_odd(sum), live);
      else
        store(to + i, convert<Term>(sum), live);
    }
  }

  Worker* worker_;
  int slot_;
  S* target_;
  i64 lowest_, size_;
  i64 owners_ = 1;  ///< A power of two. Stripe i belongs to owner i % owners_.
  i64 stripes_per_owner_;
  i64 wave_ = 0;
  Part* parts_;
  Total** pages_;
  i64* pages_used_;  ///< For each owner, a cache line apart.
  Total* totals_;
  P* copies_;
};

/// Runs `body(worker, group, part...)` for each group, and then adds the sums to their targets.
template <class Body, class... All>
INLINE bool accumulate(Worker* worker, i64 groups, f64 work, const Body& body, All*... sums) {
  i64 wave = groups;
  ((wave = lesser(wave, sums->longest_wave())), ...);
  if (!(sums->allocate(wave) && ...)) return false;
  for (i64 first = 0; first < groups; first += wave) {
    const i64 count = lesser(wave, groups - first);
    const auto run = [=](Worker * own, i64 begin, i64 end) __attribute__((always_inline)) {
      for (i64 i = begin; i < end; ++i) body(own, first + i, sums->open(i)...);
    };
    if (!parallel(worker, count, work * count / groups, run) || !(sums->merge(count) && ...))
      return false;
  }
  return (sums->finish() && ...);
}
