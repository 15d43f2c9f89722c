#include "tracing.h"

#include <algorithm>
#include <bit>

#include "conversions.h"
#include "support/stack.h"

namespace tilewright::python {
namespace {

using Kind = ir::Parameter::Kind;
using Shared = std::shared_ptr<runtime::Specialisation>;

/// How the result of a guard must match the value that the trace saw.
enum class Match { Identical, Equal, Type };

/// Stricter than ==: it tells 1 from True and 1.0, and 0.0 from -0.0.
bool indistinguishable(PyObject* now, PyObject* then) {
  if (now == then) return true;
  if (Py_TYPE(now) != Py_TYPE(then)) return false;
  if (PyFloat_Check(now)) {
    return std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(now)) ==
           std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(then));
  }
  if (PyTuple_Check(now))  // a tuple that is too deep to compare counts as changed
    return !stack_is_low() && std::ranges::equal(items_of(now), items_of(then), indistinguishable);
  if (PyLong_Check(now) || PyUnicode_Check(now)) return nb::handle(now).equal(nb::handle(then));
  // Bytes and NumPy's scalars are compared by their bytes.
  return PyObject_CheckBuffer(now) &&
         nb::steal(PyBytes_FromObject(now)).equal(nb::steal(PyBytes_FromObject(then)));
}

bool is_expected(PyObject* value, Match how, PyObject* expected) {
  switch (how) {
    case Match::Identical: return value == expected;
    case Match::Equal: return indistinguishable(value, expected);
    case Match::Type: return reinterpret_cast<PyObject*>(Py_TYPE(value)) == expected;
  }
  return false;
}

/// The number of the first guard that fails for a call with these arguments, if any does.
std::optional<size_t> first_failed_guard(nb::handle guards, nb::handle arguments) {
  const std::span constants = items_of(PyTuple_GET_ITEM(guards.ptr(), 0));
  const std::span steps = items_of(PyTuple_GET_ITEM(guards.ptr(), 1));
  std::vector<nb::object> results;
  results.reserve(steps.size() + 1);
  results.push_back(nb::borrow(arguments));
  for (size_t number = 0; number < steps.size(); ++number) {
    const std::span step = items_of(steps[number]);
    constexpr size_t kInline = 4;  // up to this many operands need no allocation
    PyObject* few[kInline] = {};
    std::vector<PyObject*> many(step.size() - 2 > kInline ? step.size() - 2 : 0);
    PyObject** operands = many.empty() ? few : many.data();
    for (size_t i = 2; i < step.size(); ++i) {
      const Py_ssize_t index = PyLong_AsSsize_t(step[i]);
      operands[i - 2] = index < 0 ? constants[~index] : results[index].ptr();
    }
    const nb::object& value = results.emplace_back(
        nb::steal(PyObject_Vectorcall(operands[0], operands + 1, step.size() - 3, nullptr)));
    if (!value.is_valid()) {
      if (!PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();
      PyErr_Clear();
      return number;
    }
    if (!is_expected(value.ptr(), static_cast<Match>(PyLong_AsLong(step[0])), step[1]))
      return number;
  }
  return std::nullopt;
}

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

void bind_guards(nb::module_& module) {
  nb::enum_<Match>(module, "Match", nb::is_arithmetic())
      .value("identical", Match::Identical)
      .value("equal", Match::Equal)
      .value("type", Match::Type);
}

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
