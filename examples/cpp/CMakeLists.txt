cmake_minimum_required(VERSION 3.18)
project(guard_example LANGUAGES CXX)

find_package(kvcanary 0.1 REQUIRED)
add_executable(guard_example main.cpp)
target_link_libraries(guard_example PRIVATE kvcanary::kvcanary)
