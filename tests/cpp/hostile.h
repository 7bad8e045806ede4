// Turns a string of bytes into calls whose buffers are honest and whose values are not. Each buffer is its
// own allocation of the exact size, so ASan sees any index that is followed.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "check.h"

class Hostile {
 public:
  Hostile(const uint8_t* data, size_t size) : data_(data), size_(size) {}

  // In [0, count). A short input repeats.
  int64_t below(int64_t count) { return size_ ? data_[next_++ % size_] % count : 0; }

  // Mostly `honest`; sometimes near it, or from the edges of the integer types.
  int64_t spoil(int64_t honest) {
    constexpr int64_t kEdges[] = {INT64_MIN,        INT32_MIN,     -2,       -1, 0, 1 << 30, INT32_MAX,
                                  int64_t{1} << 32, INT64_MAX - 1, INT64_MAX};
    const int64_t kind = below(256);
    return kind < 236 ? honest : kind < 248 ? below(80) : kEdges[below(std::size(kEdges))];
  }

  // Mostly small; now and then `large`, to pass a block's or a thread's share.
  int64_t size(int64_t count, int64_t large) { return below(64) == 63 ? large + below(count) : below(count); }

  // Now and then gives one of `fields` a value that no buffer can match, and says whether it did.
  template <class Params>
  bool break_one(Params& params, std::initializer_list<int64_t Params::*> fields) {
    constexpr int64_t kImpossible[] = {-1, INT32_MIN, INT64_MIN};
    if (below(8) != 7) return false;
    if (below(8) == 7) {
      params.struct_size = below(2) ? below(9) : sizeof(Params) + 1 + below(9);
    } else {
      params.*fields.begin()[below(fields.size())] = kImpossible[below(std::size(kImpossible))];
    }
    return true;
  }

  template <class T>
  T* buffer(int64_t count) {
    void* memory = nullptr;
    CHECK(posix_memalign(&memory, 64, count * sizeof(T)) == 0);
    T* elements = static_cast<T*>(memory);
    std::fill_n(elements, count, T{});
    owned_.emplace_back(memory, std::free);
    return elements;
  }

  // Element i is spoil(honest(i)).
  template <class T = int64_t, class Honest>
  T* values(int64_t count, Honest honest) {
    T* elements = buffer<T>(count);
    for (int64_t i = 0; i < count; ++i) elements[i] = T(spoil(honest(i)));
    return elements;
  }

  template <class T = int64_t>
  T* counting(int64_t count, int64_t first = 0, int64_t step = 1) {
    return values<T>(count, [=](int64_t i) { return first + i * step; });
  }

  // Rows that may be padded, or overlap.
  kvcanary::RequestTable<int32_t> table(int64_t rows, int64_t columns) {
    const int64_t stride = below(2) ? columns : below(2 * columns + 1);
    return {counting<int32_t>(rows && columns ? (rows - 1) * stride + columns : 0), rows, columns, stride};
  }

  kvcanary::Device cpu() { return {.threads = int32_t(1 + below(2))}; }

  // A source of any shape and strides, some negative, that just fits its buffer.
  kvcanary::Source source(int64_t num_pages, int64_t page_size) {
    kvcanary::Source source = {.num_pages = num_pages,
                               .page_size = page_size,
                               .element_bytes = 1 << below(4),
                               .format = kvcanary::FloatFormat(below(10)),
                               .ndim = int32_t(below(4))};
    int64_t low = 0, high = source.element_bytes;
    const auto stride_for = [&](int64_t size) {
      const int64_t stride = below(2) ? high - low : below(200) - 50;
      (stride < 0 ? low : high) += stride * std::max<int64_t>(size - 1, 0);
      return stride;
    };
    for (int dim = source.ndim - 1; dim >= 0; --dim) {
      source.shape[dim] = 1 + below(dim == source.ndim - 1 ? 40 : 3);
      source.strides[dim] = stride_for(source.shape[dim]);
    }
    source.slot_stride = stride_for(page_size);
    source.page_stride = stride_for(num_pages);
    source.data = buffer<char>(high - low) - low;
    return source;
  }

  kvcanary::VerifyParams verify_plan() {
    const int64_t capacity = size(40, 4100);
    return {.capacity = capacity,
            .slots = counting(capacity, 1),
            .expected_tokens = below(2) ? counting(capacity) : nullptr,
            .expected_positions = counting(capacity),
            .previous_slots = counting(capacity),
            .num_valid = counting<int32_t>(1, capacity),
            .enable = counting<int32_t>(1, 1)};
  }

 private:
  const uint8_t* data_;
  size_t size_, next_ = 0;
  std::vector<std::unique_ptr<void, void (*)(void*)>> owned_;
};

// A hostile scalar may be refused, but nothing else may go wrong.
#define CHECK_SURVIVES(call)                                                                \
  do {                                                                                      \
    const kvcanary::Status status = (call);                                                 \
    CHECK(status == kvcanary::Status::kOk || status == kvcanary::Status::kInvalidArgument); \
  } while (false)

// A call whose arguments `break_one` has broken must be refused, and any other must work.
#define CHECK_REFUSED_IF(broken, call) \
  CHECK((call) == ((broken) ? kvcanary::Status::kInvalidArgument : kvcanary::Status::kOk))

void queries(Hostile& input);
void write_and_verify(Hostile& input);
void plan_and_scatter(Hostile& input);
void sweep_plan(Hostile& input);
void guard_session(Hostile& input);
void compress_plan(Hostile& input);
void ring_plans(Hostile& input);
void cap_logits(Hostile& input);
void score_logits(Hostile& input);
