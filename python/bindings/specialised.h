#pragma once

#include "call.h"

namespace tilewright::python {

/// A kernel for one set of argument types, as Python holds it.
struct Specialised {
  std::shared_ptr<runtime::Specialisation> kernel;

  /// Another that this one keeps alive.
  Specialised part(runtime::Specialisation& other) const { return {{kernel, &other}}; }

  /// Converts `inputs`, which must be of its types. Those of constants are ignored.
  Call convert(nb::handle inputs) const;
};

/// Runs a call that has its outputs, without the GIL, and returns the kernel's results.
nb::object launch(runtime::Specialisation& kernel, Call& call);

}  // namespace tilewright::python
