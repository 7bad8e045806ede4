// Brings a warp's 32 rows (one source of one slot each) into shared memory, a stage at a time.
//
// A lane must read its own row from start to end, which straight from global memory would touch 32 lines an
// instruction. So the lanes fetch every row together, coalesced, and then each reads its own.
#pragma once

#include "common/launch.cuh"
#include "digest/layout.h"

namespace kvcanary {

// Small stages leave room for more warps, and those hide more of the wait than larger stages would.
constexpr uint32_t kStageBytes = 128;
constexpr int kBlocksPerStage = kStageBytes / kDigestBlock;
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
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(address), "l"(source),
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
__device__ __noinline__ void stage_any_rows(StagedRow* rows, int stage, uint32_t first_byte,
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

// Both stagers bring in a warp's rows, and all its lanes make every call. `fetch` starts a stage; past the
// end it commits an empty group, which keeps the count right for this.
__device__ __forceinline__ const ulonglong2* wait_for_stage(StagedRow* rows, uint32_t index) {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 1) : "memory");
  __syncwarp();
  return reinterpret_cast<const ulonglong2*>(rows[lane_id()].stage[index % kStages]);
}

// For rows of any layouts.
class RowStager {
 public:
  // An idle lane passes any valid layout and a negative slot.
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

  __device__ void fetch(uint32_t index) {
    const uint32_t first_byte = index * kStageBytes;
    if (first_byte < longest_) {
      irregular_ ? stage_any_rows<true>(rows_, index % kStages, first_byte, granule_)
                 : stage_any_rows<false>(rows_, index % kStages, first_byte, granule_);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

 private:
  StagedRow* rows_;
  uint32_t longest_, granule_;
  bool irregular_;
};

// For the usual warp, whose rows are aligned and of one shape. A stage then lies at the same offset in each,
// so a lane keeps its few addresses in registers, and a fetch is a handful of instructions with no branch.
class AlikeRowStager {
 public:
  // The lane whose layout stands for all, or -1 if the rows are not alike.
  __device__ static int model_lane(const Layout& layout, int64_t slot) {
    const int lane = __ffs(__ballot_sync(kAllLanes, slot >= 0)) - 1;
    const auto same = [&](auto value) { return value == __shfl_sync(kAllLanes, value, lane); };
    const bool alike = same(layout.bytes) & same(layout.run_bytes) & same(layout.strides[0]) &
                       (layout.granule == kDigestBlock) & !layout.irregular;
    return __all_sync(kAllLanes, slot < 0 || alike) ? lane : -1;
  }

  __device__ AlikeRowStager(StagedRow* rows, const Layout& layout, int64_t slot, int model)
      : target_(
            uint32_t(__cvta_generic_to_shared(rows[lane_id() / kBlocksPerStage].stage[0] + within_stage()))),
        bytes_(__shfl_sync(kAllLanes, layout.bytes, model)),
        run_reciprocal_(__shfl_sync(kAllLanes, layout.run_reciprocal, model)),
        run_gap_(__shfl_sync(kAllLanes, layout.strides[0] - layout.run_bytes, model)) {
    // An idle lane's row is the model's once more, which is in the cache.
    const auto own = reinterpret_cast<uint64_t>(layout.slot_start(max(slot, int64_t{0})));
    const uint64_t models = __shfl_sync(kAllLanes, own, model), start = slot < 0 ? models : own;
#pragma unroll
    for (int i = 0; i < kBlocksPerStage; ++i)
      starts_[i] = __shfl_sync(kAllLanes, start, i * kRowsAtOnce + lane_id() / kBlocksPerStage);
  }

  __device__ int stages() const { return ceil_div(bytes_, kStageBytes); }

  __device__ void fetch(uint32_t index) {
    const uint32_t byte = index * kStageBytes + within_stage();
    const int64_t offset = byte + __umulhi(byte, run_reciprocal_) * run_gap_;
#pragma unroll
    for (int i = 0; i < kBlocksPerStage; ++i) {
      const uint32_t target = target_ + index % kStages * kStageBytes + i * kRowsAtOnce * sizeof(StagedRow);
      asm volatile(
          "{ .reg .pred real; setp.lt.u32 real, %2, %3; @real cp.async.cg.shared.global.L2::256B [%0], [%1], "
          "16; }"
          :
          : "r"(target), "l"(starts_[i] + offset), "r"(byte), "r"(bytes_));
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

 private:
  static constexpr int kRowsAtOnce = kWarp / kBlocksPerStage;
  __device__ static uint32_t within_stage() { return lane_id() % kBlocksPerStage * kDigestBlock; }

  uint32_t target_, bytes_, run_reciprocal_;
  int64_t run_gap_;
  uint64_t starts_[kBlocksPerStage];
};

}  // namespace kvcanary
