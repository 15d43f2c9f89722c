#pragma once

#include <filesystem>
#include <functional>
#include <memory>

#include "autodiff/reverse.h"
#include "ir/launch_values.h"
#include "runtime/launch.h"
#include "support/append_only_list.h"
#include "tilewright/check.h"

namespace tilewright::runtime {

/// A kernel for one set of argument types, constants and static sizes. It is compiled once for each
/// layout and device that it is called with.
class Specialisation {
 public:
  /// Calls `record` to define the kernel for `example`.
  Specialisation(const std::string& name, std::vector<ir::Parameter> parameters, Arguments example,
                 const std::function<void()>& record);

  // The arguments of these three are the inputs alone. The rest take the outputs after those.

  bool accepts(Arguments arguments) const;

  /// As `accepts`, but whatever the static sizes.
  bool accepts_types(Arguments arguments) const;

  /// Names the first static size that differs in these arguments. Needs `accepts_types(arguments)`.
  std::optional<std::string> changed_size(Arguments arguments) const;

  /// Has the kernel's parameters, outputs and results.
  const ir::Graph& signature() const { return *source_graph_; }

  /// The extents of each output in turn. Lists have none here.
  std::vector<int64_t> output_extents(Arguments inputs) const;

  const std::vector<std::pair<const ir::Node*, int64_t>>& static_sizes() const {
    return assumptions_;
  }

  /// The kernel that takes these inputs and then `gradients`, one for each result or else None, and
  /// returns the gradients of the inputs at the `wanted` positions. This one keeps it.
  Specialisation& backward(const std::vector<int>& wanted, Arguments gradients, bool repeatable);

  /// The same if each result that is a float gets a gradient of its own type.
  Specialisation& backward(const std::vector<int>& wanted);

  /// Whether it adds floats in no fixed order.
  bool uses_atomics() const { return uses_atomics_; }

  /// The same for all that differ only in their tile sizes.
  const Specialisation* identity() const { return untuned_; }

  const Argument& constant(size_t parameter) const { return constants_[parameter]; }
  bool reads(size_t parameter) const { return read_[parameter]; }
  bool writes(size_t parameter) const { return written_[parameter]; }

  struct CheckedCall {
    int device;
    passes::Layout layout;
  };

  /// Makes every check that precedes a launch.
  CheckedCall check_call(Arguments arguments) const;

  /// `stream` matters only if the tensors are on a GPU.
  void launch(Arguments arguments, Host& host, void* stream = nullptr);

  CheckReport check(Arguments arguments, const CheckOptions& options, Host& host) const;

  std::string source(Arguments arguments, std::string_view target) const;

  /// Writes `path` with the extensions .h and .cpp.
  void export_to(const std::filesystem::path& path, Arguments arguments,
                 std::string_view target) const;

  /// The tile sizes that the author left to the compiler, as chosen for these arguments.
  std::vector<int64_t> open_tile_sizes(Arguments arguments) const;

  /// The same kernel with other tile sizes.
  std::shared_ptr<Specialisation> rescaled(const passes::TileScales& scales) const;

  /// From now on `tuned_for` gives `tuned` for arguments of about these sizes.
  void prefer(std::shared_ptr<Specialisation> tuned, Arguments arguments);
  Specialisation& tuned_for(Arguments arguments);

 private:
  struct Preference {
    std::vector<int> sizes;
    std::shared_ptr<Specialisation> kernel;
  };

  struct Variant {
    CheckedCall call;
    Executable launch;
  };

  /// Values that follow from a call's arguments, each with the result that it must have.
  struct ExpectedValues {
    ir::LaunchValues values;
    std::vector<std::pair<int, int64_t>> expected;  ///< An index in `values`, and its result.

    /// The index in `expected` of the first value that differs, or -1. A value that depends on a
    /// member of a list is computed for the member at `position`.
    int first_unmet(Arguments arguments, int64_t position = 0) const;
  };

  struct Backward {
    autodiff::Request request;
    std::unique_ptr<Specialisation> kernel;
  };

  Specialisation(const Specialisation& untuned, const passes::TileScales& scales);
  Specialisation(const Specialisation& forward, const autodiff::Request& request);
  Specialisation& backward(const autodiff::Request& request);
  void finish_recording();
  void make_safe(const passes::TileScales& scales);
  void check_preconditions(Arguments arguments) const;

  std::shared_ptr<ir::Graph> recorded_;      ///< The kernel as it was written.
  std::shared_ptr<ir::Graph> source_graph_;  ///< The same, after it initialises its outputs.
  passes::TileScales scales_;
  std::shared_ptr<ir::Graph> safe_;
  std::vector<Argument> constants_;
  std::vector<std::pair<const ir::Node*, int64_t>> assumptions_;
  ExpectedValues static_sizes_;  ///< `assumptions_`, ready to evaluate.
  std::vector<passes::Precondition> preconditions_;
  ExpectedValues launch_checks_;  ///< `preconditions_`, ready to evaluate.
  ir::LaunchValues output_extents_;
  std::vector<int> extent_slots_;  ///< Where those are among its values.
  bool uses_atomics_ = false;
  std::vector<bool> read_;
  std::vector<bool> written_;
  AppendOnlyList<Variant> variants_;
  AppendOnlyList<Backward> backwards_;
  Specialisation* untuned_ = this;
  AppendOnlyList<Preference> preferences_;
};

}  // namespace tilewright::runtime
