// Scans along a row, a vector at a time.

/// One component of a scan.
template <class V>
struct Running {
  V now;     ///< The present vector: first its inputs, and then its results.
  V before;  ///< The last result of the vector before, in every lane.
};

/// Each lane takes the one `distance` below it, if there is one.
template <class V>
INLINE V from_below(V x, int distance) {
  const auto lane = lane_numbers<V>();
  return shuffle(x, x, lane < distance ? lane : lane - distance);
}

/// `combine(earlier..., later...)` replaces the later vectors. Each round doubles the run of lanes
/// that a lane has combined, so lanes past the end of the row never reach those inside it.
template <int N, class Combine, class... V>
INLINE void scan_vector(bool is_first, Combine combine, Running<V>&... scan) {
#pragma GCC unroll 4
  for (int distance = 1; distance < N; distance *= 2) {
    [&](V... next) __attribute__((always_inline)) {
      combine(from_below(scan.now, distance)..., next...);
      ((scan.now = lane_numbers<V>() < distance ? scan.now : next), ...);
    }
    (scan.now...);
  }
  if (!is_first) combine(scan.before..., scan.now...);
  ((scan.before = shuffle(scan.now, scan.now, lane_numbers<V>() * 0 + (N - 1))), ...);
}
