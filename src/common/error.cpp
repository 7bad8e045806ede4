#include "common/error.h"

#include <cstdarg>
#include <cstdio>

namespace kvcanary {
namespace {
thread_local char message[512];
}

const char* last_error() { return message; }

void fail(Status status, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(message, sizeof(message), format, arguments);
  va_end(arguments);
  throw Failure{status};
}

Status internal_error(const char* what) {
  std::snprintf(message, sizeof(message), "internal error: %s", what);
  return Status::kInternalError;
}

}  // namespace kvcanary
