#pragma once

#include <kvcanary/kvcanary.h>

#include <cstdio>
#include <cstdlib>

#define CHECK(condition)                                                                            \
  do {                                                                                              \
    if (!(condition)) {                                                                             \
      std::fprintf(stderr, "%s:%d: %s is false (last error: %s)\n", __FILE__, __LINE__, #condition, \
                   kvcanary::last_error());                                                         \
      std::abort();                                                                                 \
    }                                                                                               \
  } while (false)

#define CHECK_OK(call) CHECK((call) == kvcanary::Status::kOk)
