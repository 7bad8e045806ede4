// Brings a warp's 32 rows (one source of one slot each) into shared memory, a stage at a time.
//
// A lane must read its own row from start to end, which straight from global memory would touch 32 lines an
// instruction. So the lanes fetch every row together, coalesced, and then each reads its own.
#pragma once

#include "common/launch.cuh"
#include "digest/layout.h"

namespace kvcanary {

// On an H100, 128-byte stages read more slowly, and one stage of 512 leaves a short launch waiting.
constexpr uint32_t kStageBytes = 256;
constexpr int kStages = 2;

struct alignas(16) StagedRow {
  char stage[kStages][kStageBytes];
  const char* start;
  uint32_t bytes;  // 0 for an idle lane
  uint32_t run_reciprocal;
  int64_t run_gap;  // from one run's end to the next one's start
  const Layout* layout;
  uint64_t digest;
};
static_assert(sizeof(StagedRow) / 16 % 2 == 1,
              "an odd stride spreads the lanes' 16-byte reads over all banks");

// Copies one piece, or zero-fills it without reading.
template <int kBytes>
__device__ __forceinline__ void stage_piece(char* target, const char* source, bool real) {
  const auto address = uint32_t(__cvta_generic_to_shared(target));
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source),
                 "r"(real ? 16 : 0));
  } else if constexpr (kBytes >= 4) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address), "l"(source), "n"(kBytes),
                 "r"(real ? kBytes : 0));
  } else {
    using Piece = std::conditional_t<kBytes == 2, uint16_t, uint8_t>;
    *reinterpret_cast<Piece*>(target) = real ? __ldg(reinterpret_cast<const Piece*>(source)) : Piece{0};
  }
}

template <int kGranule, bool kIrregular>
__device__ __forceinline__ void stage_rows(StagedRow* rows, int stage, uint32_t first_byte) {
  constexpr int kPiecesPerRow = kStageBytes / kGranule;
  // A group's addresses are all worked out before its first copy: the compiler moves no read of shared memory
  // past a copy into it, so one at a time, each would wait for the last.
  constexpr int kGroup = kIrregular ? 1 : kGranule == 16 ? kPiecesPerRow : 8;
#pragma unroll 1
  for (int first = 0; first < kPiecesPerRow; first += kGroup) {
    const auto row_of = [&](int i) -> StagedRow& {
      return rows[((first + i) * kWarp + lane_id()) / uint32_t{kPiecesPerRow}];
    };
    const auto within = [&](int i) {
      return ((first + i) * kWarp + lane_id()) % uint32_t{kPiecesPerRow} * kGranule;
    };
    const char* source[kGroup];
    bool real[kGroup];
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      const StagedRow& row = row_of(i);
      real[i] = first_byte + within(i) < row.bytes;
      const uint32_t byte = real[i] ? first_byte + within(i) : 0;
      source[i] = row.start + (kIrregular ? row.layout->offset_of(byte)
                                          : byte + __umulhi(byte, row.run_reciprocal) * row.run_gap);
    }
#pragma unroll
    for (int i = 0; i < kGroup; ++i)
      stage_piece<kGranule>(row_of(i).stage[stage] + within(i), source[i], real[i]);
  }
}

template <bool kIrregular>
__device__ __noinline__ void stage_awkward_rows(StagedRow* rows, int stage, uint32_t first_byte,
                                                uint32_t granule) {
  switch (granule) {
    case 16:
      return stage_rows<16, kIrregular>(rows, stage, first_byte);
    case 8:
      return stage_rows<8, kIrregular>(rows, stage, first_byte);
    case 4:
      return stage_rows<4, kIrregular>(rows, stage, first_byte);
    case 2:
      return stage_rows<2, kIrregular>(rows, stage, first_byte);
    default:
      return stage_rows<1, kIrregular>(rows, stage, first_byte);
  }
}

// All of a warp's lanes make every call.
class RowStager {
 public:
  // `rows` are this warp's. An idle lane passes any valid layout and a negative slot.
  __device__ RowStager(StagedRow* rows, const Layout& layout, int64_t slot) : rows_(rows) {
    const bool idle = slot < 0;
    StagedRow& row = rows[lane_id()];
    row.start = idle ? nullptr : layout.slot_start(slot);
    row.bytes = idle ? 0 : layout.bytes;
    row.run_reciprocal = layout.run_reciprocal;
    row.run_gap = layout.strides[0] - layout.run_bytes;
    row.layout = &layout;
    longest_ = __reduce_max_sync(kAllLanes, row.bytes);
    granule_ = __reduce_min_sync(kAllLanes, idle ? 16u : layout.granule);
    irregular_ = __any_sync(kAllLanes, !idle && layout.irregular);
    __syncwarp();
  }

  __device__ int stages() const { return ceil_div(longest_, kStageBytes); }

  // Starts fetching stage `index`. Past the end it commits an empty group, which keeps wait()'s count right.
  __device__ void fetch(uint32_t index) {
    const uint32_t first_byte = index * kStageBytes;
    if (first_byte < longest_) {
      if (irregular_) {
        stage_awkward_rows<true>(rows_, index % kStages, first_byte, granule_);
      } else if (granule_ < 16) {
        stage_awkward_rows<false>(rows_, index % kStages, first_byte, granule_);
      } else {
        stage_rows<16, false>(rows_, index % kStages, first_byte);
      }
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  // This lane's bytes of stage `index`, the oldest of the kStages in flight.
  __device__ const ulonglong2* wait(uint32_t index) {
    asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 1) : "memory");
    __syncwarp();
    return reinterpret_cast<const ulonglong2*>(rows_[lane_id()].stage[index % kStages]);
  }

 private:
  StagedRow* rows_;
  uint32_t longest_, granule_;
  bool irregular_;
};

}  // namespace kvcanary
