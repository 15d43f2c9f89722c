find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

add_compile_definitions(NDEBUG)  # or nanobind checks for the GIL at every reference count
file(GLOB bindings CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS ${bindings})
if(TILEWRIGHT_UNITY)
  compile_by_folder(_core)
  # Each of these opens a namespace whose names the others also have.
  set_source_files_properties(offload.cpp offload_engine.cpp offload_fit.cpp pipeline.cpp
                              torch_storage.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endif()
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(_core PRIVATE ${warnings})
target_link_libraries(_core PRIVATE tilewright)
install(TARGETS _core LIBRARY DESTINATION tilewright COMPONENT python EXCLUDE_FROM_ALL)
# `tilewright demo` runs this example.
install(FILES ${PROJECT_SOURCE_DIR}/examples/whole_stack.py DESTINATION tilewright
        RENAME _whole_stack.py COMPONENT python EXCLUDE_FROM_ALL)
