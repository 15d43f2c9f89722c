#include "guards.h"

#include <algorithm>
#include <bit>
#include <span>
#include <vector>

#include "support/stack.h"

namespace tilewright::python {
namespace {

/// How the result of a guard must match the value that the trace saw.
enum class Match { Identical, Equal, Type };

std::span<PyObject*> items_of(PyObject* tuple) {
  return {PySequence_Fast_ITEMS(tuple), static_cast<size_t>(PyTuple_GET_SIZE(tuple))};
}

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

}  // namespace

void bind_guards(nb::module_& module) {
  nb::enum_<Match>(module, "Match", nb::is_arithmetic())
      .value("identical", Match::Identical)
      .value("equal", Match::Equal)
      .value("type", Match::Type);
}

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

}  // namespace tilewright::python
