#include "regions/view.h"

#include "common/vectorised.h"
#include "guard/setup.h"

namespace kvcanary::regions {
namespace {

constexpr int64_t kMaxBytes = int64_t{1} << 40;

// Puts an axis outside those that the view has, and merges it with them where they lie end to end.
void add_axis(View& view, int64_t size, int64_t stride) {
  KVC_REQUIRE(size >= 0 && !__builtin_mul_overflow(view.bytes, size, &view.bytes) && view.bytes <= kMaxBytes,
              "source: expected 0 to 2^40 bytes, got an axis of %" PRId64, size);
  if (size == 1 || view.bytes == 0) return;
  const int last = view.ndim - 1;
  if (last < 0 && stride == view.run_bytes) {
    view.run_bytes *= size;
  } else if (last >= 0 && uint64_t(stride) == uint64_t(view.strides[last]) * view.shape[last]) {
    view.shape[last] *= size;
  } else {
    view.shape[view.ndim] = size;
    view.strides[view.ndim++] = stride;
  }
}

View view_of(const Source& source, int64_t num_pages) {
  guard::require_between("source.ndim", source.ndim, 0, kMaxSlotDims);
  guard::require_between("source.element_bytes", source.element_bytes, 1, kMaxBytes);
  View view = {};
  view.data = static_cast<const char*>(source.data);
  view.bytes = view.run_bytes = source.element_bytes;
  for (int dim = source.ndim - 1; dim >= 0; --dim) add_axis(view, source.shape[dim], source.strides[dim]);
  add_axis(view, source.page_size, source.slot_stride);
  add_axis(view, num_pages, source.page_stride);
  KVC_REQUIRE(view.data || view.bytes == 0, "source.data: expected memory, got null");
  uint64_t bits = 8 | view.run_bytes;
  for (int dim = 0; dim < view.ndim; ++dim) bits |= uint64_t(view.strides[dim]);
  view.granule = int32_t(bits & -bits);
  return view;
}

KVC_HD Sums sum_words(const char* start, Pieces pieces) {
  Sums sums;
  for (int64_t nth = 0; nth < pieces.count; ++nth) {
    const int64_t first = pieces.byte_of(nth) / 8;
    for (int64_t index = first; index < first + kPieceBytes / 8; ++index) {
      uint64_t word;
      std::memcpy(&word, start + 8 * index, 8);
      sums.add(index, word);
    }
  }
  return sums;
}

}  // namespace

View view_of_tensor(const Source& source) { return view_of(source, source.num_pages); }
View view_of_page(const Source& source) { return view_of(source, 1); }

Sums sum_packed_on_cpu(const char* start, Pieces pieces) { return vectorised<sum_words>(start, pieces); }

}  // namespace kvcanary::regions
