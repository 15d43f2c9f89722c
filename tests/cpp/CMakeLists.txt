include(FetchContent)
set(INSTALL_GTEST OFF)
FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest.git
                     GIT_TAG v1.15.2 GIT_SHALLOW ON FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)

file(GLOB tests CONFIGURE_DEPENDS *_test.cpp)
add_executable(tilewright_tests ${tests})
compile_by_folder(tilewright_tests)
add_executable(timeline_benchmark ${PROJECT_SOURCE_DIR}/benchmarks/timeline.cpp)
foreach(target tilewright_tests timeline_benchmark)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_compile_options(${target} PRIVATE ${warnings})
  target_link_libraries(${target} PRIVATE tilewright)
endforeach()
set_target_properties(timeline_benchmark PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
# Tests take longer to optimise than to run.
target_compile_options(tilewright_tests PRIVATE -O0)
target_link_libraries(tilewright_tests PRIVATE GTest::gtest_main)
add_test(NAME tilewright_tests COMMAND tilewright_tests)

# Linked in, the double is what dlopen("libcuda.so.1") finds, even where there is a real driver.
file(GLOB double CONFIGURE_DEPENDS ../cuda/driver/*.cpp)
add_library(cuda_double SHARED ${double})
compile_by_folder(cuda_double)
set_target_properties(cuda_double PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
target_include_directories(cuda_double PUBLIC ../cuda PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(cuda_double PRIVATE ${warnings} -O0)
target_link_libraries(cuda_double PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_link_libraries(tilewright_tests PRIVATE cuda_double)

# Offload's tests with only the sources that they need, so that ThreadSanitizer's build is short.
set(src ${PROJECT_SOURCE_DIR}/src)
file(GLOB offload CONFIGURE_DEPENDS offload_*_test.cpp ${src}/offload/*.cpp ${src}/support/*.cpp
     ${src}/timeline/*.cpp)
add_executable(offload_tests EXCLUDE_FROM_ALL ${offload} ${src}/runtime/files.cpp
               ${src}/runtime/cuda/driver.cpp ${src}/runtime/cuda/gpu.cpp)
compile_by_folder(offload_tests)
target_include_directories(offload_tests PRIVATE ${PROJECT_SOURCE_DIR}/include ${src})
target_link_libraries(offload_tests PRIVATE GTest::gtest_main cuda_double Threads::Threads
                      ${CMAKE_DL_LIBS})
