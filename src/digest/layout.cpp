#include "digest/layout.h"

#include <cinttypes>

#include "common/error.h"

namespace kvcanary {
namespace {

int64_t slot_bytes(const Source& source) {
  KVC_REQUIRE(in_range(source.ndim, kMaxSlotDims + 1), "source.ndim: expected 0 to %d, got %d", kMaxSlotDims,
              source.ndim);
  int64_t bytes = source.element_bytes;
  bool valid = bytes > 0;
  for (int dim = 0; dim < source.ndim; ++dim) {
    valid = valid && source.shape[dim] > 0 && !__builtin_mul_overflow(bytes, source.shape[dim], &bytes);
  }
  KVC_REQUIRE(valid && bytes <= kMaxSlotBytes, "source: expected 1 to %" PRId64 " bytes a slot",
              kMaxSlotBytes);
  return bytes;
}

// Merges the axes that lie end to end, so that runs are as long and dimensions as few as they can be.
void find_runs(const Source& source, Layout& layout) {
  layout.run_bytes = uint32_t(source.element_bytes);
  for (int dim = source.ndim - 1; dim >= 0; --dim) {
    const auto size = uint32_t(source.shape[dim]);
    const int64_t stride = source.strides[dim];
    const int last = layout.ndim - 1;
    if (size == 1) continue;
    if (last < 0 && stride == layout.run_bytes) {
      layout.run_bytes *= size;
    } else if (last >= 0 && uint64_t(stride) == uint64_t(layout.strides[last]) * layout.shape[last]) {
      layout.shape[last] *= size;
    } else {
      layout.shape[layout.ndim] = size;
      layout.strides[layout.ndim++] = stride;
    }
  }
}

uint8_t granule_of(const Layout& layout) {
  uint64_t bits = kDigestBlock | reinterpret_cast<uintptr_t>(layout.data) | layout.bytes | layout.run_bytes;
  if (layout.num_slots > layout.page_size) bits |= uint64_t(layout.page_stride);
  if (layout.page_size > 1) bits |= uint64_t(layout.slot_stride);
  for (int dim = 0; dim < layout.ndim; ++dim) bits |= uint64_t(layout.strides[dim]);
  return uint8_t(bits & -bits);
}

}  // namespace

Source source_at(const Source* sources, int64_t index) {
  KVC_REQUIRE(sources, "sources: expected an array, got null");
  const uint64_t stride = std::min<uint64_t>(sources->struct_size, sizeof(Source));
  return upgraded(*reinterpret_cast<const Source*>(reinterpret_cast<const char*>(sources) + index * stride));
}

Layout make_layout(const Source& source, int64_t max_bytes) {
  Layout layout = {};
  KVC_REQUIRE(source.num_pages >= 0 && source.page_size > 0 &&
                  !__builtin_mul_overflow(source.num_pages, source.page_size, &layout.num_slots),
              "source: expected a count of pages and a positive page_size, got %" PRId64 " and %" PRId64,
              source.num_pages, source.page_size);
  KVC_REQUIRE(source.data || layout.num_slots == 0, "source.data: expected memory, got null");
  layout.data = static_cast<const char*>(source.data);
  layout.page_size = source.page_size;
  layout.page_stride = source.page_stride;
  layout.slot_stride = source.slot_stride;
  layout.format = source.format;
  layout.bytes = uint32_t(std::min(slot_bytes(source), max_bytes));
  find_runs(source, layout);
  layout.granule = granule_of(layout);
  if (layout.ndim > 0) {
    constexpr uint64_t kOne = uint64_t{1} << 32;
    const bool exact = layout.run_bytes > 1 && uint64_t{layout.bytes} * layout.run_bytes <= kOne;
    layout.irregular = layout.ndim > 1 || !exact;
    layout.run_reciprocal = uint32_t(ceil_div<uint64_t>(kOne, layout.run_bytes));
  }
  return layout;
}

}  // namespace kvcanary
