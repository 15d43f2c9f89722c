#include "tilewright/pipeline.h"

#include <nanobind/operators.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <cerrno>

#include "bindings.h"
#include "pipeline/check.h"
#include "pipeline/cost_model.h"
#include "pipeline/decode.h"
#include "signals.h"
#include "support/replace_files.h"
#include "support/text.h"
#include "timeline/escape.h"
#include "units.h"

namespace tilewright::python {
namespace {

using namespace nb::literals;
using namespace pipeline;

/// Accepts any Python integer, so that one that overflows gets the usual error about the limits.
int64_t count(std::string_view name, nb::handle value) {
  int64_t result = 0;
  if (!nb::isinstance<nb::bool_>(value) && PyIndex_Check(value.ptr()) &&
      nb::try_cast(value, result)) {
    return result;
  }
  throw ScheduleError(cat(name, " is ", nb::repr(value).c_str(),
                          "; it must be a whole number, at least 1 and within the limits"));
}

void translate(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::filesystem::filesystem_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrnoWithFilename(PyExc_OSError, error.path1().c_str());
  }
}

/// A `Figure` in which each number may also be a size such as "1MiB".
using Sizes = std::variant<NumberOrText<double>, std::vector<NumberOrText<double>>>;

Figure to_figure(std::string_view name, const Sizes& sizes, auto parse) {
  const auto number = [&](const NumberOrText<double>& size) -> double {
    if (const double* plain = std::get_if<double>(&size)) return *plain;
    try {
      return parse(timeline::printable(std::get<std::string>(size)), name);
    } catch (const ArgumentError& error) {
      throw ScheduleError(error.what());
    }
  };
  if (const auto* one = std::get_if<NumberOrText<double>>(&sizes)) return number(*one);
  std::vector<double> numbers;
  for (const NumberOrText<double>& size : std::get<1>(sizes)) numbers.push_back(number(size));
  return numbers;
}

/// By default costs count memory in microbatches, where a cap of "1GiB" would silently limit
/// nothing.
Figure memory_cap(const Sizes& memory, const Costs& costs) {
  return to_figure("memory", memory, [&](std::string_view text, std::string_view name) {
    const int64_t bytes = parse_bytes(text, name);
    if (std::ranges::max(numbers(costs.activations)) > 1) return bytes;
    throw ScheduleError(cat("memory is ", excerpt(text),
                            ", but the costs do not count bytes; give activations as a size too, "
                            "or profile with in_bytes=True"));
  });
}

nb::object to_python(const std::optional<Figure>& figure) {
  const nb::object value = nb::cast(figure);
  return nb::isinstance<nb::list>(value) ? nb::tuple(value) : value;
}

nb::dict to_dict(const Costs& costs) {
  nb::dict fields;
  fields["forward"] = to_python(costs.forward);
  fields["backward_input"] = to_python(costs.backward_input);
  fields["backward_weight"] = to_python(costs.backward_weight);
  fields["transfer"] = to_python(costs.transfer);
  fields["held"] = to_python(costs.held);
  fields["backward"] = to_python(costs.backward);
  fields["activations"] = to_python(costs.activations);
  fields["resident"] = to_python(costs.resident);
  fields["buffers"] = to_python(costs.buffers);
  fields["offload_bandwidth"] = to_python(costs.offload_bandwidth);
  fields["per_stage"] = costs.per_stage;
  return fields;
}

void bind_costs(nb::module_& module) {
  nb::class_<Costs> costs(
      module, "Costs",
      "What one microbatch costs in all of one rank's layers. Each cost is a number, or a list "
      "with a number for each rank (with `per_stage`, for each stage).\n\n"
      "`forward`, `backward_input` and `backward_weight` are times in any one unit, and `backward` "
      "is the time of both gradients in one pass, if that is not their sum. `transfer` delays the "
      "receiver. `activations` sets the unit of memory, and `held` is the share of it that stays "
      "between the two gradients. `resident` memory is always in use, and so are `buffers` for "
      "each microbatch. `offload_bandwidth` is the memory copied per unit of time. Amounts of "
      "memory may be sizes such as '1MiB', which count bytes.");
  costs
      .def(
          "__init__",
          [](Costs* self, Figure forward, Figure input, Figure weight, Figure transfer, Figure held,
             std::optional<Figure> backward, const Sizes& activations, const Sizes& resident,
             const Sizes& buffers, const std::optional<Sizes>& bandwidth, bool per_stage) {
            Costs made{forward, input, weight, transfer, held, backward};
            made.activations = to_figure("activations", activations, parse_bytes);
            made.resident = to_figure("resident", resident, parse_bytes);
            made.buffers = to_figure("buffers", buffers, parse_bytes);
            if (bandwidth) {
              made.offload_bandwidth = to_figure("offload_bandwidth", *bandwidth, parse_bandwidth);
            }
            made.per_stage = per_stage;
            made.validate();
            new (self) Costs(made);
          },
          "forward"_a = 1.0, "backward_input"_a = 0.5, "backward_weight"_a = 0.5,
          "transfer"_a = 0.0, "held"_a = 1.0, nb::kw_only(), "backward"_a = nb::none(),
          "activations"_a = 1.0, "resident"_a = 0.0, "buffers"_a = 0.0,
          "offload_bandwidth"_a = nb::none(), "per_stage"_a = false)
      .def("to_dict", to_dict,
           "The arguments that make these costs, in a form that JSON can store.")
      .def(
          "replace",
          [](const Costs& self, const nb::kwargs& changes) {
            nb::dict fields = to_dict(self);
            fields.update(changes);
            return nb::type<Costs>()(**fields);
          },
          "A copy with some arguments changed.")
      .def(nb::self == nb::self)  // NOLINT(misc-redundant-expression)
      .def("__hash__",
           [](const Costs& self) { return nb::hash(nb::tuple(to_dict(self).values())); })
      .def("__getstate__", to_dict)
      .def("__setstate__",
           [](Costs* self, const nb::dict& fields) {
             new (self) Costs(nb::cast<Costs>(nb::type<Costs>()(**fields)));
           })
      .def("__repr__", [](const Costs& self) {
        const nb::dict usual = to_dict({});
        std::vector<std::string> shown;
        for (const auto [name, value] : to_dict(self)) {
          if (shown.size() >= 5 && value.equal(usual[name])) continue;
          shown.push_back(cat(nb::str(name).c_str(), "=", nb::repr(value).c_str()));
        }
        return cat("Costs(", join(shown, ", "), ")");
      });
  for (const auto [key, value] : to_dict({})) {
    const std::string name = nb::cast<std::string>(key);
    costs.def_prop_ro(name.c_str(), [name](const Costs& self) -> nb::object {
      return to_dict(self)[name.c_str()];
    });
  }
}

void bind_action(nb::module_& module) {
  const auto parse = [](Action* self, std::string_view cell) {
    new (self) Action(Action::parse(cell));
  };
  nb::class_<Action>(module, "Action", "One cell of a schedule, in PyTorch's grammar: `0F3`.")
      .def("__init__", parse, "cell"_a)
      .def_ro("stage", &Action::stage, "The stage's number in the whole pipeline, from 0.")
      .def_prop_ro("kind", &Action::kind_text, "As in a file: 'F', 'I', 'W', 'B', 'SEND_F', ...")
      .def_ro("microbatch", &Action::microbatch, "From 0, or -1 for a kind that has none.")
      .def(nb::self == nb::self)  // NOLINT(misc-redundant-expression)
      .def("__hash__", [](const Action& self) { return nb::hash(nb::cast(self.text())); })
      .def("__getstate__", &Action::text)
      .def("__setstate__", parse)
      .def("__str__", &Action::text)
      .def("__repr__", [](const Action& self) { return cat("Action('", self.text(), "')"); });
}

using Cells = std::vector<std::vector<std::variant<Action, std::string>>>;

void init_schedule(Schedule* self, const Cells& cells) {
  Rows rows(cells.size());
  for (int rank = 0; rank < std::ssize(cells); ++rank) {
    for (const auto& cell : cells[rank]) {
      poll_interrupt(rows[rank].size());
      try {
        const Action* action = std::get_if<Action>(&cell);
        rows[rank].push_back(action ? *action : Action::parse(std::get<std::string>(cell)));
      } catch (const ScheduleError& error) {
        throw ScheduleError(cat(place_in_rows(rank, rows[rank].size()), ": ", error.what()));
      }
    }
  }
  new (self) Schedule(std::move(rows));
}

void bind_schedule(nb::module_& module) {
  using State = std::tuple<std::string, std::string, std::optional<double>>;
  nb::class_<Schedule>(
      module, "Schedule",
      "What each rank does, in order. Every schedule has passed the checker: each action appears "
      "once, memory returns to zero, and nothing deadlocks.")
      .def("__init__", init_schedule, "rows"_a, nb::call_guard<HandlingSignals>(),
           "Checks a row of actions for each rank, with all of its transfers or none.")
      .def_prop_ro("name", &Schedule::name, "One of `NAMES`, 'search' or 'custom'.")
      .def_prop_ro("ranks", &Schedule::ranks, "How many ranks run it.")
      .def_prop_ro("stages", &Schedule::stages, "How many stages all ranks have together.")
      .def_prop_ro("microbatches", &Schedule::microbatches, "How many microbatches a step has.")
      .def_prop_ro("placement", &Schedule::placement, "Each stage's rank.")
      .def_prop_ro("offloads", &Schedule::offloads, "Whether any activations leave their rank.")
      .def_prop_ro("lower_bound", &Schedule::lower_bound,
                   "From `search`: no schedule of the kind searched has a lower objective.")
      .def(
          "stages_of",
          [](const Schedule& self, int64_t rank) {
            require_rank(Plan::of(self)->shape, rank);
            return Plan::of(self)->shape.stages_by_rank()[rank];
          },
          "rank"_a, "The rank's stages, ascending.")
      .def(
          "actions",
          [](const Schedule& self, int64_t rank) {
            Row row;
            for (const Action action : self.row(rank)) {
              if (computes(action)) row.push_back(without_overlap(action));
            }
            return row;
          },
          "rank"_a, "The rank's computations, in order.")
      .def(
          "program",
          [](const Schedule& self, int64_t rank, const std::optional<Costs>& costs, bool training) {
            return self.program(rank, costs.value_or(Costs{}), training);
          },
          "rank"_a, "costs"_a = nb::none(), nb::kw_only(), "training"_a = true, LongCall(),
          "The actions that the rank executes, with its sends, receives and offloads, in an order "
          "that cannot deadlock. `costs` only decide when receives are posted, and must be the "
          "same on every rank. Unless `training`, there are only forwards.")
      .def("csv", &Schedule::csv, nb::kw_only(), "transfers"_a = false, LongCall(),
           "The text that `to_csv` writes.")
      .def(
          "to_csv", write_csv, "path"_a, nb::kw_only(), "transfers"_a = false, LongCall(),
          "Saves PyTorch's `compute_only` form or, with `transfers`, its `compute_comms` form. The "
          "file is replaced whole, or left as it was.")
      .def(nb::self == nb::self)  // NOLINT(misc-redundant-expression)
      .def("__hash__", [](const Schedule& self) { return nb::hash(nb::cast(self.csv())); })
      .def(
          "__getstate__",
          [](const Schedule& self) { return State(self.csv(), self.name(), self.lower_bound()); },
          LongCall())
      .def("__setstate__",
           [](Schedule* self, const State& state) {
             const HandlingSignals handling_signals;
             Plan plan = *Plan::of(parse_csv(std::get<0>(state)));
             std::tie(std::ignore, plan.name, plan.lower_bound) = state;
             new (self) Schedule(Plan::unchecked(std::move(plan)));
           })
      .def("__repr__", [](const Schedule& self) {
        return cat("Schedule(name='", self.name(), "', ranks=", self.ranks(),
                   ", stages=", self.stages(), ", microbatches=", self.microbatches(), ")");
      });
}

void bind_report(nb::module_& module) {
  nb::class_<Report>(module, "Report", "One simulated step. Lists have a number for each rank.")
      .def_ro("makespan", &Report::makespan, "From the first start to the last finish.")
      .def_ro("spans", &Report::spans, "From each rank's first start to its own last finish.")
      .def_ro("span", &Report::span, "The longest of `spans`.")
      .def_ro("busy", &Report::busy, "The time that each rank computes.")
      .def_ro("bubble", &Report::bubble, "The average rank's idle share of the makespan.")
      .def_ro("span_bubble", &Report::span_bubble, "The average rank's idle share of `span`.")
      .def_ro("peak_memory", &Report::peak_memory, "In the unit of `Costs.activations`.")
      .def_prop_ro(
          "critical_path", [](const Report& self) { return self.critical_path; },
          "A chain of waits from time 0 to the makespan.")
      .def(
          "times",
          [](const Report& self, int64_t rank) {
            std::vector<std::tuple<Action, double, double>> found;
            for (const auto& [action, start, finish] : self.times(rank)) {
              found.emplace_back(action, start, finish);
            }
            return found;
          },
          "rank"_a, "Each computation of the rank, then each copy, with its start and its finish.")
      .def("timeline", &Report::timeline, "columns"_a = 100, LongCall(),
           "A picture for a terminal.")
      .def("svg", &Report::svg, LongCall(), "A picture, with each rank's memory curve.")
      .def("trace", &Report::trace, "microseconds_per_unit"_a = 1000.0, LongCall(),
           "JSON for Perfetto.")
      .def("__repr__", [](const Report& self) {
        return cat("Report(makespan=", self.makespan, ", bubble=", self.bubble,
                   ", span_bubble=", self.span_bubble, ", peak_memory=[",
                   join(self.peak_memory, ", "), "])");
      });
}

Schedule search_from_python(nb::handle ranks, nb::handle microbatches,
                            const std::optional<Costs>& costs, const std::optional<Sizes>& memory,
                            nb::handle chunks, std::string_view objective,
                            const std::optional<std::vector<int>>& placement) {
  if (objective != "makespan" && objective != "span") {
    throw ScheduleError(
        cat("objective is ", excerpt(objective), "; it must be 'makespan' or 'span'"));
  }
  const Costs given = costs.value_or(Costs{});
  const SearchOptions options{memory ? std::optional(memory_cap(*memory, given)) : std::nullopt,
                              count("chunks", chunks),
                              objective == "span" ? Objective::Span : Objective::Makespan,
                              placement.value_or(std::vector<int>{})};
  const int64_t sizes[] = {count("ranks", ranks), count("microbatches", microbatches)};
  const HandlingSignals handling_signals;
  const nb::gil_scoped_release unlocked;
  return search(sizes[0], sizes[1], given, options);
}

Partition partition_from_python(nb::handle ranks, nb::handle microbatches, const Costs& costs,
                                const std::optional<Sizes>& memory,
                                const std::optional<Sizes>& checkpoint, const Sizes& temporary,
                                bool reproducible) {
  PartitionOptions options{.temporary = to_figure("temporary", temporary, parse_bytes),
                           .reproducible = reproducible};
  if (memory) options.memory = memory_cap(*memory, costs);
  if (checkpoint) options.checkpoint = to_figure("checkpoint", *checkpoint, parse_bytes);
  const int64_t sizes[] = {count("ranks", ranks), count("microbatches", microbatches)};
  const HandlingSignals handling_signals;
  const nb::gil_scoped_release unlocked;
  return partition(sizes[0], sizes[1], costs, options);
}

void bind_partition(nb::module_& module) {
  nb::class_<Partition>(module, "Partition",
                        "A model's layers as one stage for each rank, and the schedule for those.")
      .def_ro("starts", &Partition::starts, "Each stage's first layer.")
      .def_ro("recomputed", &Partition::recomputed,
              "The layers whose forward runs again in their backward.")
      .def_ro("costs", &Partition::costs, "Those of the stages.")
      .def_ro("schedule", &Partition::schedule, "The order in which the ranks run the stages.")
      .def_ro("lower_bound", &Partition::lower_bound,
              "No cut, recomputation and schedule have a shorter makespan.")
      .def("__repr__", [](const Partition& self) {
        return cat("Partition(starts=[", join(self.starts, ", "), "], recomputed=[",
                   join(self.recomputed, ", "), "])");
      });
  module.def("partition", partition_from_python, "ranks"_a, "microbatches"_a, "costs"_a,
             "memory"_a = nb::none(), nb::kw_only(), "checkpoint"_a = nb::none(),
             "temporary"_a = 0.0, "reproducible"_a = false,
             "Chooses the cut, the recomputed layers and the schedule together, with a peak within "
             "`memory` on every rank. The result is deterministic.\n\nThe lists in `costs` have a "
             "number for each layer. `checkpoint` is the memory that a layer keeps if it is "
             "recomputed, and `temporary` what its passes need only as they run. If "
             "`reproducible`, each stage sums its weight gradients in the order of the "
             "microbatches.");
}

}  // namespace

void bind_pipeline(nb::module_ module) {
  nb::register_exception_translator(translate);
  bind_costs(module);
  bind_action(module);
  bind_schedule(module);
  bind_report(module);
  bind_partition(module);
  module.attr("NAMES") = nb::tuple(nb::cast(std::vector(names().begin(), names().end())));
  module.def(
      "build",
      [](std::string_view name, nb::handle ranks, nb::handle microbatches, nb::handle chunks) {
        return build(name, count("ranks", ranks), count("microbatches", microbatches),
                     chunks.is_none() ? std::nullopt : std::optional(count("chunks", chunks)));
      },
      "name"_a, "ranks"_a, "microbatches"_a, nb::kw_only(), "chunks"_a = nb::none(),
      nb::call_guard<HandlingSignals>(),
      "The published schedule with one of `NAMES`, for any positive counts. Only `interleaved` has "
      "a choice of `chunks`, the stages on each rank; it has 2 unless told.");
  module.def(
      "simulate",
      [](const Schedule& schedule, const std::optional<Costs>& costs) {
        return simulate(schedule, costs.value_or(Costs{}));
      },
      "schedule"_a, "costs"_a = nb::none(), LongCall(),
      "The times and the memory of one step, with every action as early as it can be.");
  module.def("search", search_from_python, "ranks"_a, "microbatches"_a, "costs"_a = nb::none(),
             "memory"_a = nb::none(), "chunks"_a = 1, "objective"_a = "makespan", nb::kw_only(),
             "placement"_a = nb::none(),
             "The best schedule found whose peak is within `memory` on every rank. The result is "
             "deterministic.\n\n`memory` may be a size such as '1GiB' if `costs` count bytes. "
             "`objective` is 'makespan' or 'span'. With several `chunks` a rank the search "
             "also chooses where the stages go, unless `placement` gives each stage's rank. It "
             "offloads where `costs` have an `offload_bandwidth` and offloading pays.");
  module.def("memory_cap", memory_cap);
  module.def("read_csv", read_csv, "path"_a, LongCall(),
             "Reads and checks a schedule in PyTorch's grammar, with or without its transfers.");
  module.def(
      "replace_file",
      [](const std::filesystem::path& path, std::string_view text) {
        replace_files({{path, text}});
      },
      "path"_a, "text"_a, LongCall());
}

}  // namespace tilewright::python
