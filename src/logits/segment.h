// The passes over one segment of a row. A squad makes each together; on the CPU they are the vectorised
// loops.
#pragma once

#include "common/team.h"
#include "logits/fold.h"
#include "logits/scores.h"
#ifdef __CUDACC__
#include "logits/pack.cuh"
#else
#include "common/vectorised.h"
#endif

namespace kvcanary::logits {

struct Sum {
  template <class T>
  KVC_HD T operator()(T a, T b) const {
    return a + b;
  }
};

// Passes over a NaN in `b`.
struct Larger {
  KVC_HD float operator()(float a, float b) const {
#ifdef __CUDA_ARCH__
    return fmaxf(a, b);
#else
    return b > a ? b : a;  // fmaxf would not vectorise
#endif
  }
};

// For weight * exponent. Below this the weight is 0, and 0 * -inf would be NaN.
KVC_HD float finite_exponent(float exponent) { return Larger{}(-200.0f, exponent); }

// The fitted cap can put a lower logit a last place above the peak, which a low temperature would magnify
// without bound. NaN stays NaN.
KVC_HD float at_most(float capped, float capped_peak) {
#ifdef __CUDA_ARCH__
  float least;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(least) : "f"(capped), "f"(capped_peak));
  return least;
#else
  return capped > capped_peak ? capped_peak : capped;
#endif
}

// One lane's share of a segment, in fp32. Past the row's end it holds NaN, for which no comparison is true.
class Share {
 public:
  static constexpr int kItems = kSegment / Team::kLanes;

  KVC_HD Share(const Scores& op, int64_t row, int64_t segment) : length_(op.segment_length(segment)) {
    op.with_logits(row, segment * kSegment, Loader{this});
  }

#ifdef __CUDACC__
  // A share as it is stored. Nothing waits for its loads until it becomes a Share, so a kernel can ask for
  // the next segment before it works on this one.
  template <class Logit>
  struct Stored {
    static constexpr int kSize = 16 / sizeof(Logit);
    uint4 words[kItems / kSize];
    int length;

    __device__ __forceinline__ Stored(const Logit* logits, int length) : length(length) {
      if (length == kSegment && Pack<Logit, kSize>::fits(logits)) {
#pragma unroll
        for (int first = 0; first < kItems; first += kSize)
          words[first / kSize] = *reinterpret_cast<const uint4*>(logits + place(first));
        return;
      }
      const Logit padding = narrow<Logit>(NAN);
#pragma unroll
      for (int first = 0; first < kItems; first += kSize) {
        const int start = place(first);
        Pack<Logit, kSize> pack;
#pragma unroll
        for (int i = 0; i < kSize; ++i) pack.items[i] = i < length - start ? (logits + start)[i] : padding;
        words[first / kSize] = bits_as<uint4>(pack);
      }
    }
  };

  template <class Logit>
  __device__ __forceinline__ explicit Share(const Stored<Logit>& stored) : length_(stored.length) {
    unpack(stored);
  }
#endif

  // An item's place in the segment. It is the same for every type, so equal values give equal sums.
  KVC_HD static int place(int item) {
    if constexpr (Team::kLanes == 1) return item;
    return (item / kAdjacent * Team::kLanes + Team::lane()) * kAdjacent + item % kAdjacent;
  }

  KVC_HD float operator[](int item) const { return values_[item]; }

  // These two are over the whole segment.
  KVC_HD float peak() const {
    return fold(-INFINITY, Larger{}, [&](int item) { return values_[item]; });
  }
  KVC_HD int32_t count_at_least(float logit) const {
#ifdef __CUDA_ARCH__
    // In fp32, which is exact this far, and which a GPU adds twice as fast as integers.
    return int32_t(fold(0.0f, Sum{}, [&](int item) { return values_[item] >= logit ? 1.0f : 0.0f; }));
#else
    return fold(0, Sum{}, [&](int item) { return int32_t{values_[item] >= logit}; });
#endif
  }

  KVC_HD void apply_cap(const Weigher<OptionalCap>& weigher) {
    if (!weigher.cap.on) return;
    for_items([&](int item) {
      values_[item] = at_most(weigher.cap.cap.apply<Division::kFast>(values_[item]), weigher.origin);
    });
  }

  // Keeps the logits above `edge`, and those equal to it up to `last_place`. The others become NaN.
  KVC_HD void mark_below(float edge, int last_place) {
    for_items([&](int item) {
      const float value = values_[item];
      values_[item] = (value > edge) | ((value == edge) & (place(item) <= last_place)) ? value : NAN;
    });
  }

  // These two come after the cap, which would give -inf a weight again.
  KVC_HD void drop_marked() {
    for_items([&](int item) { values_[item] = Larger{}(-INFINITY, values_[item]); });
  }
  KVC_HD void drop_padding() {
    if (length_ == kSegment) return;
    for_items([&](int item) { values_[item] = place(item) < length_ ? values_[item] : -INFINITY; });
  }

  // Sets the weight and the moment from the capped logits, and uses them up.
  KVC_HD void weigh(const Weigher<OptionalCap>& weigher, Summary& summary) {
#ifdef __CUDA_ARCH__
    // Summing as it goes spares a register for each item.
    float weight = 0, moment = 0;
    for_items([&](int item) {
      const float exponent = (values_[item] - weigher.origin) * weigher.slope, one = power_of_two(exponent);
      weight += one;
      moment = fmaf(one, finite_exponent(exponent), moment);
    });
    summary.weight = Team::reduce(weight, Sum{});
    summary.moment = Team::reduce(moment, Sum{});
#else
    float moments[kItems];
    for_items([&](int item) {
      const float exponent = (values_[item] - weigher.origin) * weigher.slope;
      values_[item] = power_of_two(exponent);
      moments[item] = values_[item] * finite_exponent(exponent);
    });
    summary.weight = fold(0.0f, Sum{}, [&](int item) { return values_[item]; });
    summary.moment = fold(0.0f, Sum{}, [&](int item) { return moments[item]; });
#endif
  }

#ifdef __CUDACC__
  // A quicker way to apply the cap and weigh, for the usual segment that has no logit beyond the cap. Returns
  // false for any other. A GPU could not otherwise keep up with its memory.
  __device__ __forceinline__ bool weigh_within_cap(const Cap& cap, float slope, Summary& summary) const {
    if (length_ < kSegment || !CapPolynomial::suits(cap, slope)) return false;
    float largest = 0;
    for_items([&](int item) { largest = fmaxf(largest, fabsf(values_[item])); });
    if (__any_sync(kAllLanes, largest > cap.limit)) return false;
    const CapPolynomial polynomial(cap, slope);
    const float origin = __fmul_rn(summary.peak, polynomial.factor(summary.peak));
    const auto exponent_of = [&](float logit) { return fmaf(logit, polynomial.factor(logit), -origin); };
    float weight = 0, moment = 0;
    for_items([&](int item) {
      const float exponent = exponent_of(values_[item]), one = power_of_two(exponent);
      weight += one;
      moment = fmaf(one, exponent, moment);
    });
    // The peak's exponent is the origin's rounding error. Left in, it could give a logprob above 0.
    const float error = exponent_of(summary.peak), peak_weight = power_of_two(error);
    summary.weight = Team::reduce(weight, Sum{}) + (1 - peak_weight);
    summary.moment = Team::reduce(moment, Sum{}) - __fmul_rn(peak_weight, error);
    return true;
  }
#endif

 private:
  static constexpr int kAdjacent = 8;  // 16 bytes of the narrow types

  // Not a lambda, since GCC may leave one out of line and so without the caller's instruction set.
  struct Loader {
    Share* share;

    template <class Logit>
    KVC_HD void operator()(const Logit* logits) const {
      share->load(logits);
    }
  };

  template <class Logit>
  KVC_HD void load(const Logit* logits) {
#ifdef __CUDA_ARCH__
    unpack(Stored<Logit>(logits, length_));
#else
    for (int item = 0; item < length_; ++item) values_[item] = widen(logits[item]);
    for (int item = length_; item < kItems; ++item) values_[item] = NAN;
#endif
  }

#ifdef __CUDACC__
  template <class Logit>
  __device__ __forceinline__ void unpack(const Stored<Logit>& stored) {
    constexpr int kSize = Stored<Logit>::kSize;
    for_items([&](int item) { values_[item] = widen_item<Logit>(stored.words[item / kSize], item % kSize); });
  }
#endif

  // A GPU keeps the values in registers only if every index is a constant.
  template <class Body>
  KVC_HD static void for_items(Body body) {
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
    for (int item = 0; item < kItems; ++item) body(item);
  }

  template <class T, class Combine, class Term>
  KVC_HD static T fold(T identity, Combine combine, Term term) {
#ifdef __CUDA_ARCH__
    T total = identity;
    for_items([&](int item) { total = combine(total, term(item)); });
    return Team::reduce(total, combine);
#else
    return fold_in_lanes(kItems, identity, combine, term);
#endif
  }

  alignas(Team::kLanes == 1 ? 64 : 4) float values_[kItems];
  int length_;
};

// The first pass. It uses the share up.
KVC_HD Summary summarise(const Scores& op, Share& share, float target_logit, double temperature) {
  Summary summary;
  summary.peak = share.peak();
  summary.at_least = share.count_at_least(target_logit);
  const auto weigher = op.weigher(summary.peak, temperature);
#ifdef __CUDA_ARCH__
  if (op.cap.on && share.weigh_within_cap(op.cap.cap, weigher.slope, summary)) return summary;
#endif
  share.apply_cap(weigher);
  share.drop_padding();
  share.weigh(weigher, summary);
  return summary;
}

// Leaves the tokens under `floor` out of a summary's weight and moment. The row must hold no NaN.
KVC_HD void truncate_summary(const Scores* op, int64_t row, int64_t segment, Key floor) {
  Summary& stored = op->summaries(row)[segment];
  Summary summary = {stored.peak, 0, 0, 0};
  const int64_t first = segment * kSegment;
  if (op->order.key(summary.peak, first) >= floor) {
    Share share(*op, row, segment);
    share.mark_below(op->order.logit(floor),
                     int(clamped<int64_t>(op->order.column(floor) - first, -1, kSegment)));
    const auto weigher = op->weigher(summary.peak, op->temperature(row));
    share.apply_cap(weigher);
    share.drop_marked();
    share.weigh(weigher, summary);
  }
  if (Team::lane() == 0) {
    stored.weight = summary.weight;
    stored.moment = summary.moment;
  }
}

// A bit for each item of a Share.
struct ItemSet {
  static constexpr int kWords = Share::kItems / 32;
  uint32_t words[kWords];
};

// The items that are not outside [low, high]. That includes NaN, and so the padding.
KVC_HD ItemSet items_between(const Scores* op, int64_t row, int64_t segment, float low, float high) {
  const Share share(*op, row, segment);
  ItemSet found;
  for (int word = 0; word < ItemSet::kWords; ++word) {
    uint32_t bits = 0;
#ifdef __CUDA_ARCH__
#pragma unroll
#elif !defined(__CUDACC__)
#pragma GCC unroll 4  // after vectorising; unrolled in full first, it would stay scalar
#endif
    for (int bit = 0; bit < 32; ++bit) {
      const float value = share[word * 32 + bit];
      bits |= uint32_t(!((value < low) | (value > high))) << bit;
    }
    found.words[word] = bits;
  }
  return found;
}

// Runs one of the passes above out of line: they are long, and the row's code calls them from many places.
template <auto pass, class... Args>
KVC_HD_COLD auto run_pass(Args... args) {
#ifdef __CUDACC__
  return pass(args...);
#else
  return vectorised<pass>(args...);
#endif
}

}  // namespace kvcanary::logits
