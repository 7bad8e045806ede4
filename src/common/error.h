// Errors are exceptions inside the library and status codes at its boundary.
#pragma once

#include <algorithm>
#include <cstring>
#include <exception>

#include "kvcanary/core.h"

namespace kvcanary {

// Its text is already in last_error().
struct Failure {
  Status status;
};

[[noreturn]] void fail(Status status, const char* format, ...) __attribute__((format(printf, 2, 3)));
Status internal_error(const char* what);

#define KVC_REQUIRE(condition, ...)                                                        \
  do {                                                                                     \
    if (!(condition)) ::kvcanary::fail(::kvcanary::Status::kInvalidArgument, __VA_ARGS__); \
  } while (false)

// The body of every public function runs in here.
template <class Body>
Status at_boundary(Body&& body) noexcept {
  try {
    body();
    return Status::kOk;
  } catch (const Failure& failure) {
    return failure.status;
  } catch (const std::exception& error) {
    return internal_error(error.what());
  }
}

template <class Growable>
void check_struct_size(const Growable& given) {
  // A new field in the padding at a struct's end would take whatever an older caller left there.
  struct Extended : Growable {
    char field;
  };
  static_assert(sizeof(Extended) > sizeof(Growable), "end the struct on a multiple of 8 bytes");
  KVC_REQUIRE(given.struct_size > sizeof(given.struct_size) && given.struct_size <= sizeof(Growable),
              "struct_size: expected its default, at most %zu, got %llu; %s", sizeof(Growable),
              static_cast<unsigned long long>(given.struct_size),
              given.struct_size > sizeof(Growable) ? "is the header newer than the library?"
                                                   : "was the struct cleared?");
}

// A caller's struct in today's layout: the fields that its header lacked take their defaults.
template <class Params>
Params upgraded(const Params& given) {
  check_struct_size(given);
  Params params;
  std::memcpy(static_cast<void*>(&params), &given, given.struct_size);
  params.struct_size = sizeof(Params);
  return params;
}

// The other way round: fills as much of a caller's struct as its header had.
template <class Result>
void deliver(Result result, Result* target) {
  KVC_REQUIRE(target, "the result pointer is null");
  check_struct_size(*target);
  result.struct_size = target->struct_size;
  std::memcpy(static_cast<void*>(target), &result, result.struct_size);
}

}  // namespace kvcanary
