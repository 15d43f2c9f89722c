#include "tracing.h"

#include "conversions.h"
#include "guards.h"

namespace tilewright::python {
namespace {

using Kind = ir::Parameter::Kind;
using Shared = std::shared_ptr<runtime::Specialisation>;

nb::handle guards_in(nb::handle entry) { return PyTuple_GET_ITEM(entry.ptr(), 0); }

const Shared& specialisation_in(nb::handle entry) {
  return *static_cast<Shared*>(PyCapsule_GetPointer(PyTuple_GET_ITEM(entry.ptr(), 1), nullptr));
}

/// The parameters of the kernel that is being defined. A constant is the caller's own object.
nb::list parameters_of(const nb::tuple& objects) {
  nb::list values;
  for (int i = 0; i < static_cast<int>(objects.size()); ++i) {
    switch (ir::builder().graph.parameters[i].kind) {
      case Kind::Scalar: values.append(detail::parameter<Tile>(i)); break;
      case Kind::Tensor: values.append(detail::parameter<Tensor>(i)); break;
      case Kind::List: values.append(detail::parameter<TensorList>(i)); break;
      default: values.append(objects[i]);
    }
  }
  return values;
}

/// Names the value that differs from the last call with arguments of these types, and so causes a
/// new trace. Returns None if there was no such call.
nb::object what_changed(const nb::list& entries, const nb::tuple& objects,
                        runtime::Arguments arguments) {
  for (const nb::handle entry : nb::tuple(entries)) {
    const runtime::Specialisation& known = *specialisation_in(entry);
    if (!known.accepts_types(arguments)) continue;
    if (const auto failed = first_failed_guard(guards_in(entry), objects))
      return guards_in(entry).attr("subjects")[*failed];
    if (const auto size = known.changed_size(arguments))
      return nb::cast("the static size " + *size);
  }
  return nb::none();
}

}  // namespace

Shared find_or_trace(nb::handle kernel, const runtime::SpecialisationCache& signature,
                     const nb::tuple& objects, runtime::Arguments arguments) {
  static const nb::handle name = PyUnicode_InternFromString("_specialisations");
  signature.check_arguments(arguments);
  auto entries = nb::borrow<nb::list>(nb::getattr(kernel, name));
  // A guard may run Python, and so let another thread change the list.
  for (size_t i = 0; i < entries.size(); ++i) {
    const nb::object entry = entries[i];
    const Shared& known = specialisation_in(entry);
    if (!known->accepts(arguments) || first_failed_guard(guards_in(entry), objects)) continue;
    if (i > 0 && i < entries.size() && entry.is(entries[i])) {
      PyObject** first = PySequence_Fast_ITEMS(entries.ptr());
      std::rotate(first, first + i, first + i + 1);
    }
    return known;
  }
  nb::object guards;
  Shared traced = std::make_shared<runtime::Specialisation>(
      signature.name, signature.parameters, arguments,
      [&] { guards = kernel.attr("_trace")(objects, parameters_of(objects)); });
  const nb::capsule owner(new Shared(traced),
                          [](void* shared) noexcept { delete static_cast<Shared*>(shared); });
  kernel.attr("_keep")(nb::make_tuple(guards, owner), what_changed(entries, objects, arguments));
  return traced;
}

}  // namespace tilewright::python
