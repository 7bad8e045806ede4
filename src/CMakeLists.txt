# Every source file in these folders belongs to the library.
set(folders common canary guard compress logits)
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
target_link_libraries(kvcanary PRIVATE Threads::Threads)
# The static CUDA runtime must stay private, or it would stand in for the one that torch loads.
# nodelete: the worker threads outlive any dlclose.
target_link_options(kvcanary PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined LINKER:-z,nodelete)

install(TARGETS kvcanary LIBRARY DESTINATION lib)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/ DESTINATION include)

# The logits loops vectorise only if both sides of a select may be computed, and fuse as nvcc does.
file(GLOB logits_loops logits/*_cpu.cpp)
set_source_files_properties(${logits_loops} PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math;-ffp-contract=fast")
