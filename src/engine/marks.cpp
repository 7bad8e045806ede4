#include "engine/marks.h"

#include "common/parallel.h"
#include "common/region.h"
#include "common/vectorised.h"

namespace kvcanary::engine {
namespace {

constexpr int64_t kLogitsPerGrain = 1 << 18;

template <class Logit>
KVC_HD int mark_part(Part<Logit> part) {
  int mark = kWasRead;
  for (int64_t i = 0; i < part.count; ++i) mark |= mark_of(logits::widen(part.first[i]));
  return mark;
}

void run_marks(Cpu cpu, const LogitRows& rows, uint8_t* marks) {
  logits::with_float_type(rows.type, [&]<class Logit>(Logit) {
    const int64_t grain = kLogitsPerGrain * kMarksPerRow / rows.columns;
    parallel_for(cpu, rows.rows * kMarksPerRow, grain, [&](int64_t begin, int64_t end) {
      for (int64_t at = begin; at < end; ++at)
        marks[at] = vectorised<mark_part<Logit>>(Part<Logit>(rows, at / kMarksPerRow, at % kMarksPerRow));
    });
  });
}

}  // namespace

Status mark_logits(const LogitRows& rows, uint8_t* marks, const Device& device) {
  return at_boundary([&] {
    KVC_REQUIRE(in_range(rows.rows - 1, INT32_MAX / kMarksPerRow) && rows.columns > 0,
                "logits: expected 1 to 2^28 rows and a column, got %" PRId64 " x %" PRId64, rows.rows,
                rows.columns);
    const int64_t element_bytes = logits::element_bytes(rows.type, "logits");
    expect_apart({{"logits", rows.data, element_bytes, rows.columns, rows.rows, rows.row_stride}},
                 {{"marks", marks, 1, rows.rows * kMarksPerRow}});
    dispatch(device, [&](auto backend) { run_marks(backend, rows, marks); });
  });
}

}  // namespace kvcanary::engine
