find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
execute_process(
  COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/cmake/find_dlpack.py
  OUTPUT_VARIABLE dlpack_folder
  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
pybind11_add_module(_native NO_EXTRAS ${sources})
target_include_directories(_native SYSTEM PRIVATE ${dlpack_folder})
target_include_directories(_native PRIVATE ..) # for engine/calls.h alone
target_link_libraries(_native PRIVATE kvcanary::kvcanary)
# As one unit, since most of each file's compile time is pybind11's.
set_target_properties(_native PROPERTIES INSTALL_RPATH $ORIGIN/lib UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
install(TARGETS _native LIBRARY DESTINATION .)
