#include <gtest/gtest.h>

#include <cmath>
#include <string>
#include <string_view>
#include <utility>

#include "tilewright/error.h"
#include "timeline/escape.h"
#include "timeline/render.h"

namespace tilewright::timeline {
namespace {

testing::AssertionResult contains(const std::string& text, std::string_view part) {
  if (text.find(part) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << part << " is not in\n" << text;
}

Schedule two_tiles() {
  Timeline work;
  const ResourceId copier = work.add_resource("copy in", "core 0");
  const ResourceId vector = work.add_resource("compute", "core 0");
  const PoolId local = work.add_pool("local");
  for (int tile = 0; tile < 2; ++tile) {
    const TaskId load = work.add_task(copier, 1, "load", tile);
    const TaskId gelu = work.add_task(vector, 2, "gelu", tile);
    work.depend(gelu, load);
    work.allocate(load, local, 256);
    work.release(gelu, local, 256);
  }
  return simulate(std::move(work));
}

TEST(TimelineText, DrawsRowsLegendAndPeaks) {
  EXPECT_EQ(render_text(two_tiles(),
                        {.title = "GELU", .time_unit = "modelled cycles", .text_columns = 20}),
            "GELU\n"
            "core 0 copy in  L0==L1==............   40% busy\n"
            "core 0 compute  ....G0======G1======   80% busy\n"
            "                0                  5\n"
            "L load, G gelu\n"
            "makespan 5 modelled cycles\n"
            "local: peak 512\n");
}

TEST(TimelineText, NeitherCutsNumbersShortNorHidesShortTasks) {
  Timeline work;
  const ResourceId slow = work.add_resource("計算");
  work.add_task(slow, 2, "fill", 12);
  work.add_task(slow, 3, "F", 12);
  work.add_task(work.add_resource("fast"), 0.1, "F");
  EXPECT_EQ(render_text(simulate(work), {.text_columns = 5}),
            "計算  I=F12  100% busy\n"
            "fast  :....    2% busy\n"
            "      0   5\n"
            "I fill\n"
            "makespan 5\n");
}

TEST(TimelineSvg, ShowsUnitsAndMemory) {
  const std::string svg = render_svg(two_tiles(), {.time_unit = "modelled cycles"});
  EXPECT_TRUE(contains(svg, ">makespan 5 modelled cycles</text>"));
  EXPECT_TRUE(contains(svg, "<title>gelu 1: 3 to 5</title>"));
  EXPECT_TRUE(contains(svg, ">local: peak 512</text>"));
}

TEST(TimelineSvg, DoesNotGrowWithTheNumberOfTasks) {
  const auto size_for = [](int tasks) {
    Timeline work;
    const ResourceId engine = work.add_resource("engine");
    const PoolId pool = work.add_pool("pool");
    for (int i = 0; i < tasks; ++i) work.allocate(work.add_task(engine, 1, "step", i), pool, 1);
    return render_svg(simulate(std::move(work))).size();
  };
  EXPECT_LT(size_for(50'000), size_for(5'000) * 5 / 4);
}

TEST(TimelineTrace, ScalesTimesAndNamesTracks) {
  const std::string trace =
      render_trace(two_tiles(), {.title = "modelled", .microseconds_per_unit = 0.35});
  EXPECT_TRUE(contains(trace, R"("process_name","pid":1,"args":{"name":"modelled: core 0"}})"));
  EXPECT_TRUE(contains(trace, R"("thread_name","pid":1,"tid":5,"args":{"name":"compute"}})"));
  EXPECT_TRUE(contains(trace, R"({"ph":"X","name":"gelu 1","pid":1,"tid":5,"ts":1.050,"dur":0.700,)"
                              R"("args":{"critical_path":true}})"));
  EXPECT_TRUE(
      contains(trace, R"("C","name":"local","pid":2,"ts":0.350,"args":{"allocated":512}})"));
}

TEST(TimelineRender, CopesWithNothingToDraw) {
  Timeline stuck;
  const TaskId task = stuck.add_task(stuck.add_resource("engine"), 1, "loop");
  stuck.depend(task, task);
  stuck.add_pool("unused");
  for (const Schedule& schedule : {simulate({}), simulate(stuck)}) {
    for (const auto render : {render_text, render_svg, render_trace}) {
      EXPECT_FALSE(contains(render(schedule, {}), "nan"));
      EXPECT_FALSE(contains(render(schedule, {}), "inf"));
    }
  }
  EXPECT_TRUE(contains(render_text(simulate(stuck)), "'loop' on engine depends on 'loop'"));
  EXPECT_TRUE(contains(render_svg(simulate(stuck)), "deadlocked"));
}

TEST(TimelineRender, RefusesBadOptions) {
  EXPECT_THROW(render_text(two_tiles(), {.text_columns = 0}), ArgumentError);
  for (const double scale : {0.0, -1.0, std::nan(""), 1e300}) {
    EXPECT_THROW(render_trace(two_tiles(), {.microseconds_per_unit = scale}), ArgumentError);
  }
}

TEST(TimelineRender, NamesStayTextEverywhere) {
  const std::string name = "<b>\"\x1b[2J\xff";
  Timeline work;
  const ResourceId resource = work.add_resource(name, name);
  const PoolId pool = work.add_pool(name);
  for (int i = 0; i < 2; ++i) work.allocate(work.add_task(resource, 1, name), pool, 1);
  const Schedule schedule = simulate(work);
  const RenderOptions options{.title = name, .time_unit = name};

  for (const auto render : {render_text, render_svg, render_trace}) {
    EXPECT_EQ(render(schedule, options).find_first_of("\x1b\xff"), std::string::npos);
  }
  EXPECT_FALSE(contains(render_svg(schedule, options), "<b>"));
  EXPECT_FALSE(contains(render_trace(schedule, options), "<b>\""));
}

TEST(TimelineEscape, SpellsOutControlsAndKeepsTheRest) {
  EXPECT_EQ(printable("größe 計算 🙂"), "größe 計算 🙂");
  EXPECT_EQ(printable("a\nb\xc2\x9b\xe2\x80\xa8"), R"(a\u000ab\u009b\u2028)");
  EXPECT_EQ(xml_text("<a b='&\">"), "&lt;a b=&apos;&amp;&quot;&gt;");
  EXPECT_EQ(json_string(std::string("\"\\\0", 3)), R"("\"\\\u0000")");
}

TEST(TimelineEscape, ReplacesEachByteOfBadUtf8) {
  EXPECT_EQ(printable("\xe8\xa8"), "\ufffd\ufffd");                      // cut short
  EXPECT_EQ(printable("\xc3("), "\ufffd(");                              // no continuation
  EXPECT_EQ(printable("\xc0\xbc"), "\ufffd\ufffd");                      // an overlong '<'
  EXPECT_EQ(printable("\xed\xa0\x80"), "\ufffd\ufffd\ufffd");            // a surrogate
  EXPECT_EQ(printable("\xf4\x90\x80\x80"), "\ufffd\ufffd\ufffd\ufffd");  // past U+10FFFF
}

}  // namespace
}  // namespace tilewright::timeline
