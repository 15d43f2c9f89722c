cmake_minimum_required(VERSION 3.24)
project(tour LANGUAGES CXX)

find_package(tilewright 0.1 REQUIRED)

add_executable(tour tour.cpp)
target_link_libraries(tour PRIVATE tilewright::tilewright)
