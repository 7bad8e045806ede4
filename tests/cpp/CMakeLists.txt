# ci/test-cpp builds these under ASan and UBSan; ci/fuzz links the same harness to libFuzzer.
option(KVCANARY_FUZZ "Link the harness to libFuzzer (clang)" OFF)

add_executable(api_test api_test.cpp)
add_executable(kernels_test kernels_test.cpp)
add_executable(hostile_inputs hostile_canary.cpp hostile_guard.cpp hostile_kernels.cpp hostile_main.cpp)
foreach(test api_test kernels_test hostile_inputs)
  target_link_libraries(${test} PRIVATE kvcanary::kvcanary)
  add_test(NAME ${test} COMMAND ${test})
endforeach()
if(KVCANARY_FUZZ)
  target_compile_definitions(hostile_inputs PRIVATE KVC_LIBFUZZER)
  target_link_options(hostile_inputs PRIVATE -fsanitize=fuzzer)
endif()
