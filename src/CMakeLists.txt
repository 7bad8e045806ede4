# Every source file in these folders belongs to the library.
set(folders common digest compat guard regions compress logits engine)
list(TRANSFORM folders APPEND /*.cpp OUTPUT_VARIABLE patterns)
if(KVCANARY_WITH_CUDA)
  list(TRANSFORM folders APPEND /*.cu OUTPUT_VARIABLE cuda_patterns)
  list(APPEND patterns ${cuda_patterns})
endif()
file(GLOB sources CONFIGURE_DEPENDS ${patterns})

find_package(Threads REQUIRED)
add_library(kvcanary SHARED ${sources})
add_library(kvcanary::kvcanary ALIAS kvcanary)
target_include_directories(kvcanary PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE .)
target_compile_definitions(kvcanary PRIVATE KVC_VERSION="${PROJECT_VERSION}"
                                            KVC_WITH_CUDA=$<BOOL:${KVCANARY_WITH_CUDA}>)
target_link_libraries(kvcanary PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
# Changes no result. Without it, GCC vectorises a loop that chooses between floats only for AVX-512.
target_compile_options(kvcanary PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fno-trapping-math>)
target_compile_features(kvcanary INTERFACE cxx_std_17)
# Only the API is exported: a visible static CUDA runtime would stand in for the one that torch loads.
# nodelete: the worker threads outlive any dlclose.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(kvcanary PRIVATE LINKER:--version-script,${exports} LINKER:-z,nodelete)
set_target_properties(kvcanary PROPERTIES LINK_DEPENDS ${exports})

# The library has no version in its name: its API only grows, and a wheel keeps no symlinks.
install(TARGETS kvcanary EXPORT kvcanary LIBRARY DESTINATION lib INCLUDES DESTINATION include)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/ DESTINATION include)
install(EXPORT kvcanary NAMESPACE kvcanary:: FILE kvcanaryConfig.cmake DESTINATION lib/cmake/kvcanary)
include(CMakePackageConfigHelpers)
write_basic_package_version_file(kvcanaryConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/kvcanaryConfigVersion.cmake DESTINATION lib/cmake/kvcanary)
