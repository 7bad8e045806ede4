#include "regions/heads.h"

#include "common/region.h"
#include "engine/calls.h"
#include "regions/passes.h"

namespace kvcanary::engine {

Status add_head_digests(const Source& source, int64_t number, int64_t first_head, const int64_t* slots,
                        int64_t count, uint64_t* digests, const Device& device) {
  return at_boundary([&] {
    KVC_REQUIRE(source.ndim > 0, "source: expected an axis of heads, got none");
    expect_apart({{"slots", slots, sizeof(*slots), count}}, {{"digests", digests, sizeof(*digests), count}});
    Source one = source;
    one.page_size = one.shape[0] = 1;
    const regions::View head = regions::view_of_page(one);
    const regions::DigestHeads pass = {
        .head = head,
        .heads = source.shape[0],
        .head_stride = source.strides[0],
        .num_slots = source.num_pages * source.page_size,
        .page_size = source.page_size,
        .page_stride = source.page_stride,
        .slot_stride = source.slot_stride,
        .first_word = (uint64_t(number) << 32) + first_head * regions::DigestHeads::words_of(head),
        .slots = slots,
        .num_listed = count,
        .digests = digests};
    dispatch(device, [&](auto backend) { regions::run_items(backend, pass, count, nullptr); });
  });
}

}  // namespace kvcanary::engine
