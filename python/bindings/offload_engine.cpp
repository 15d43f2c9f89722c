#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "offload/checksum.h"
#include "offload/engine.h"
#include "offload/spill_file.h"
#include "torch_storage.h"

namespace tilewright::python {
namespace {

using namespace nb::literals;
using namespace offload;

// A call may wait for another thread to leave the engine, and that thread may need the GIL.
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

/// An object with the methods `fingerprint` and `replay`.
class PythonReplayer : public Replayer {
 public:
  explicit PythonReplayer(nb::object replayer) : replayer_(std::move(replayer)) {}

  ~PythonReplayer() override {
    const nb::gil_scoped_acquire gil;
    replayer_.reset();
  }

  void fingerprint(ValueId value, const Storage& storage) override {
    const nb::gil_scoped_acquire gil;
    replayer_.attr("fingerprint")(value, object_of(storage));
  }

  Storages replay(const Program& program, const Inputs& sources) override {
    const nb::gil_scoped_acquire gil;
    const nb::dict inputs;
    for (const auto& [value, storage] : sources) inputs[nb::int_(value)] = object_of(*storage);
    const std::vector operations(program.operations.begin(), program.operations.end());
    Storages results;
    for (const nb::handle result :
         replayer_.attr("replay")(operations, program.last_uses, program.results, inputs)) {
      results.push_back(storage_from(nb::borrow(result)));
    }
    return results;
  }

 private:
  nb::object replayer_;
};

/// Python only passes it on.
struct Instant {
  Timestamp time;
};

std::shared_ptr<Engine> make_engine(int64_t bytes, std::unique_ptr<Store> store,
                                    std::shared_ptr<MemoryGauge> gauge) {
  return gauge ? Engine::create(bytes, std::move(store), std::move(gauge))
               : Engine::create(bytes, std::move(store));
}

void bind_tape(nb::module_& module) {
  const nb::class_<Instant> opaque(module, "Instant");
  nb::class_<Tape>(module, "Tape")
      .def_static(
          "create",
          [](nb::object replayer) {
            return std::make_shared<Tape>(std::make_unique<PythonReplayer>(std::move(replayer)));
          })
      .def("add_value", &Tape::add_value)
      .def("add_operation",
           [](Tape& tape, std::vector<ValueId> inputs, const std::vector<int64_t>& bytes,
              const Instant& start, const Instant& finish, bool costly) {
             return tape.add_operation(std::move(inputs), bytes, {start.time, finish.time}, costly);
           })
      .def("hold", &Tape::hold)
      .def("forget_storage", [](Tape& tape, ValueId value) { tape.set_storage(value, {}); })
      .def("close", &Tape::close);
}

}  // namespace

void bind_offload_engine(nb::module_& module) {
  bind_tape(module);
  nb::class_<Engine::SaveHandle>(module, "SaveHandle")
      .def(
          "load",
          [](Engine::SaveHandle& saved, Stream stream, int place) {
            std::shared_ptr<Storage> storage;
            {
              const nb::gil_scoped_release released;
              storage = saved.load(stream, place);
            }
            return object_of(*storage);
          },
          "stream"_a, "module"_a = 0);

  nb::class_<Engine>(module, "Engine")
      .def_static(
          "on_disk",
          [](int64_t bytes, const std::optional<fs::path>& folder, bool verify,
             std::shared_ptr<MemoryGauge> gauge) {
            return make_engine(bytes, disk_store(folder, verify), std::move(gauge));
          },
          "budget"_a, "folder"_a.none(), "verify"_a, "gauge"_a.none() = nb::none())
      .def_static(
          "in_pinned_memory",
          [](int64_t bytes, int device, std::function<nb::object(size_t)> allocate,
             std::shared_ptr<MemoryGauge> gauge) {
            return make_engine(bytes, pinned_store(device, std::move(allocate)), std::move(gauge));
          },
          "budget"_a, "device"_a, "allocate"_a, "gauge"_a.none() = nb::none())
      .def(
          "begin_forward",
          [](Engine& engine, std::optional<int64_t> needed_at, std::optional<int64_t> reload_at) {
            engine.begin_forward(needed_at ? std::optional(ScheduledBackward{*needed_at, reload_at})
                                           : std::nullopt);
          },
          "needed_at"_a.none(), "reload_at"_a.none(), WithoutGil())
      .def("end_forward", &Engine::end_forward, WithoutGil())
      .def("abandon_forward", &Engine::abandon_forward, WithoutGil())
      .def(
          "save",
          [](Engine& engine, nb::object storage, std::string name, Stream stream, Tape* tape,
             ValueId value, int place) {
            auto held = storage_from(std::move(storage));
            Origin origin{tape ? tape->shared_from_this() : nullptr, value};
            const nb::gil_scoped_release released;
            return engine.save(std::move(held), std::move(name), stream, std::move(origin), place);
          },
          "storage"_a, "name"_a, "stream"_a, "tape"_a.none() = nb::none(), "value"_a = 0,
          "module"_a = 0)
      .def("wants_tape", &Engine::wants_tape, WithoutGil())
      .def(
          "now", [](Engine& engine, Stream stream) { return Instant{engine.now(stream)}; },
          WithoutGil())
      .def("describe_forward", &Engine::describe_forward, WithoutGil())
      .def("note_operation", &Engine::note_operation, WithoutGil())
      .def(
          "pass_site",
          [](Engine& engine, int place, bool in_backward, int64_t bytes, Stream stream) {
            engine.pass({place, in_backward, bytes}, stream);
          },
          WithoutGil())
      .def("end_backward", &Engine::end_backward, WithoutGil())
      .def("has_seen", &Engine::has_seen, WithoutGil())
      .def("peak", &Engine::peak, WithoutGil())
      .def("least_growth", &Engine::least_growth, WithoutGil())
      .def("state_allowance", &Engine::state_allowance, WithoutGil())
      .def("fit_report", &Engine::fit_report, WithoutGil())
      .def("note_unmanaged", &Engine::note_unmanaged, WithoutGil())
      .def("reach", &Engine::reach, WithoutGil())
      .def("await_offload", &Engine::await_offload, WithoutGil())
      .def("take_warning", &Engine::take_warning, WithoutGil())
      .def("report", &Engine::report, WithoutGil());

  module.def("is_in_memory", is_in_memory);
  module.def("try_folder", [](const fs::path& folder) { const SpillFile file(folder); });
  module.def(
      "checksum",
      [](uintptr_t address, size_t size) {
        return checksum({reinterpret_cast<const std::byte*>(address), size});
      },
      WithoutGil());
}

}  // namespace tilewright::python
