cmake_minimum_required(VERSION 3.18)
project(capped LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(kvcanary REQUIRED)  # scikit-build-core finds the installed wheel with no flags

pybind11_add_module(capped NO_EXTRAS capped.cpp)
target_link_libraries(capped PRIVATE kvcanary::kvcanary)
# Finds the library in a kvcanary installed beside this module. Elsewhere, `import kvcanary` first.
set_target_properties(capped PROPERTIES INSTALL_RPATH $ORIGIN/kvcanary/lib)
install(TARGETS capped LIBRARY DESTINATION .)
