#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bindings.h"
#include "runtime/specialisation.h"

namespace tilewright::python {

/// The arguments of one call, converted without copying any tensor. The tensors are kept alive for
/// as long as this object.
class Call {
 public:
  explicit Call(size_t count);

  /// Throws an ArgumentError that names `name` if `object` is not something that a kernel takes.
  void add(nb::handle object, const std::string& name);

  /// Allocates the outputs of `kernel`, in the library of `inputs`, and adds them.
  void add_outputs(const runtime::Specialisation& kernel, nb::handle inputs);

  /// What `kernel` returns: None, one of those outputs, or a tuple.
  nb::object results(const runtime::Specialisation& kernel) const;

  /// The PyTorch tensors among the arguments that `kernel` writes.
  nb::list written_by(const runtime::Specialisation& kernel) const;

  /// Increments the versions of those tensors.
  void bump_versions(const runtime::Specialisation& kernel) const;

  /// The current stream of the first tensor whose library can report one, or else the default
  /// one. Other libraries are told to make their tensors ready on it.
  void* stream();

  std::vector<Argument> arguments;

 private:
  /// False if `object` is no tensor at all.
  bool view(nb::handle object, TensorView& out);
  void view_through_capsule(nb::handle object, TensorView& out);
  nb::object export_capsule(nb::handle object, bool on_gpu);
  void view_array(nb::handle array, TensorView& out);
  Argument convert(nb::handle object, const std::string& name);

  std::vector<nb::object> owners_;
  std::vector<nb::object> outputs_;
  std::vector<std::pair<size_t, nb::handle>> torch_tensors_;
  bool may_be_traced_ = false;
  std::optional<void*> stream_;
  std::vector<nb::object> ready_on_default_stream_;
};

}  // namespace tilewright::python
