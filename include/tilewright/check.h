#pragma once

// The checker, which finds a kernel's mistakes by interpreting it on a model of a multi-core
// device.

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "tilewright/argument.h"
#include "tilewright/memory.h"

namespace tilewright {

namespace timeline {
struct Schedule;
}

/// The device that the checker models. Each core has local memory and three engines, which work at
/// the same time: copy-in, compute and copy-out.
struct Device {
  int64_t cores = 8;
  int64_t local_bytes = 256 << 10;
  int64_t copy_alignment = 32;         ///< A copy starts at a multiple of this many bytes.
  int64_t preferred_copy_bytes = 512;  ///< A copy is timed as a multiple of this many bytes.
  double copy_latency = 100e-9;        ///< Seconds for each copy.
  double copy_bandwidth = 50e9;        ///< Bytes a second, for each engine.
  double vector_rate = 20e9;           ///< Operations on elements a second, for each core.

  /// Throws an ArgumentError that names the first field with an invalid value.
  void validate() const;
};

struct CheckOptions {
  /// The expected ("golden") values, by the name of an output or a probe.
  std::map<std::string, Argument> expect = {};

  /// A value passes if it is within atol + rtol * |golden|. By default, as in torch.testing.
  std::optional<double> rtol = {};
  std::optional<double> atol = {};

  /// Whether the first operation that makes a NaN or an infinity is an error.
  bool finite = false;

  Device device = {};
};

/// What a kernel did, counted exactly.
struct CheckCounts {
  /// The elements of an output that no store reached.
  struct Unwritten {
    std::string name;
    int64_t count;
    std::vector<int64_t> first;  ///< The index of the first such element.
  };

  int64_t bytes_read = 0;  ///< Counts tensors only, and not local memory.
  int64_t bytes_written = 0;
  int64_t operations = 0;     ///< On elements; a multiplication and an addition are two.
  int64_t scratch_bytes = 0;  ///< The most scratch and queue memory that one core held.
  std::vector<Unwritten> unwritten;
};

/// The counts, and times that are modelled from the Device rather than measured.
class CheckReport : public CheckCounts {
 public:
  CheckReport(CheckCounts counts, std::shared_ptr<const timeline::Schedule> schedule)
      : CheckCounts(std::move(counts)), schedule_(std::move(schedule)) {}

  double modelled_seconds() const;

  /// For "copy in", "compute" and "copy out", the time that engine worked on the busiest core.
  std::map<std::string, double> modelled_busy_seconds() const;

  std::string summary() const;

  /// The modelled timeline: for a terminal, as a picture, and as JSON for Perfetto.
  std::string timeline() const;
  std::string svg() const;
  std::string trace() const;

 private:
  std::shared_ptr<const timeline::Schedule> schedule_;
};

/// Names `value` so that a check can compare it with a golden array, and returns it. It costs
/// nothing when compiled. The golden array holds the values of all iterations: where a loop runs
/// along an axis of the tile, that axis has the loop's full length, and every other loop adds a
/// leading axis. Alternatively, `at` gives the tile's place in the array as spans, `all` and
/// scalars.
Tile probe(const std::string& name, const Tile& value, const std::optional<Indices>& at = {},
           const Location& where = Location::here());

}  // namespace tilewright
