#include "tilewright/staging.h"

#include <nanobind/stl/function.h>

#include "conversions.h"
#include "tilewright/check.h"

namespace tilewright::python {
namespace {

using namespace nb::literals;

View to_view(nb::handle object) {
  if (nb::isinstance<View>(object)) return nb::cast<View>(object);
  if (nb::isinstance<Tile>(object)) {
    ir::builder().fail(
        "copy_async takes memory, not a loaded tile; write x.view(part) for x[part]");
  }
  return to_tensor(object);
}

}  // namespace

void bind_staging(nb::module_& module) {
  const nb::class_<View> view(module, "View",
                              "A part of a tensor or a buffer, named for a copy but not loaded.");
  nb::borrow<nb::class_<Tensor>>(nb::type<Tensor>())
      .def(
          "view",
          [](const Tensor& x, const nb::args& at) { return View(x, to_indices(only_or_all(at))); },
          "Names a part for copy_async, by spans, slices and integers.");

  nb::class_<Queue>(module, "Queue",
                    "A ring of buffers. Each goes round by acquire, push, pop and release.")
      .def(
          "acquire", [](const Queue& queue) { return queue.acquire(here()); },
          "The next free buffer, once its copies have ended.")
      .def(
          "push", [](const Queue& queue, Any buffer) { queue.push(to_tensor(buffer), here()); },
          "buffer"_a, "Hands on an acquired buffer.")
      .def(
          "pop", [](const Queue& queue) { return queue.pop(here()); },
          "The buffer that was pushed first, once its copies have ended.")
      .def(
          "release",
          [](const Queue& queue, Any buffer) { queue.release(to_tensor(buffer), here()); },
          "buffer"_a, "Gives a buffer back.");

  module.def(
      "queue",
      [](Any shape, Any dtype, Any depth) {
        return Queue(to_shape(shape), to_dtype(dtype), to_constant(depth, "the depth of a queue"),
                     here());
      },
      "shape"_a, "dtype"_a, "depth"_a = 2, "A ring of `depth` buffers in a core's local memory.");
  module.def(
      "scratch",
      [](Any shape, Any dtype) { return scratch(to_shape(shape), to_dtype(dtype), here()); },
      "shape"_a, "dtype"_a,
      "A buffer in a core's local memory. `:` means its valid extent, which a copy or a whole "
      "assignment sets.");
  module.def(
      "copy_async",
      [](Any target, Any source) { copy_async(to_view(target), to_view(source), here()); },
      "target"_a, "source"_a, "Starts a copy between a view of a tensor and a buffer.");
  module.def(
      "barrier", [] { barrier(here()); }, "Waits for all of this core's copies.");
  module.def("split", [](Any length, Any align, Any cores, const std::function<void(Span)>& body) {
    split(to_tile(length), to_tile(align), to_tile(cores), body, here());
  });
  module.def(
      "probe",
      [](Any name, Value tile, Any at) {
        if (!nb::isinstance<nb::str>(name))
          ir::builder().fail("the name of a probe is a string, not ", describe(name));
        return probe(nb::cast<std::string>(name), to_tile(tile), unless_none(at, to_indices),
                     here());
      },
      "name"_a, "tile"_a, "at"_a = nb::none(),
      "Names a tile for `check(expect=...)`, and returns it. It costs nothing when compiled.");
}

}  // namespace tilewright::python
