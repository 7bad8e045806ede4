// token_scores' second pass: a team turns one row's summaries into its results.
#pragma once

#include "logits/search.h"
#ifdef __CUDACC__
#include "logits/shortlist.cuh"
#endif

namespace kvcanary::logits {

// Most calls need only a little of this code. Alone, that part takes fewer of a GPU's registers, and fewer
// fetches of instructions, which are much of a small batch's time.
enum class Path { kShort, kGeneral };

class RowScores {
 public:
  KVC_HD RowScores(const Scores& op, int64_t row, Workspace& workspace)
      : op_(op),
        row_(row),
        temperature_(op.temperature(row)),
        peak_(row_peak(op, row)),
        weigher_(op.weigher(peak_, temperature_)),
        workspace_(workspace),
        search_(op, row, peak_, workspace) {}

  template <Path kPath>
  KVC_HD void run() {
    merge_summaries();
    if constexpr (kPath == Path::kGeneral) {
      const Truncation truncation = op_.truncation(row_);
      if (!truncation.valid) weight_ = NAN;
      if (is_distribution()) truncate(truncation);
    }

    const TokenScoresParams& wanted = op_.wanted;
    const int64_t top_k = wanted.top_k, targets = op_.params.targets_per_row;
    int64_t* const ids = wanted.top_ids + row_ * top_k;
    const Key* keys = top_k ? shortlisted(top_k) : nullptr;
    if constexpr (kPath == Path::kGeneral)
      if (top_k && !keys) keys = search_.highest(uint32_t(top_k), reinterpret_cast<Key*>(ids));

    if (Team::member() == Team::size() - 1) {
      wanted.ranks[row_] = rank_;
      wanted.entropy[row_] = logf(float(weight_)) - float(M_LN2) * float(moment_) / float(weight_);
    }
    // One loop for both kinds of result, so that they share the long fp64 code.
    for (int64_t i = Team::member(); i < top_k + targets; i += Team::size()) {
      const bool is_top = i < top_k;
      const int64_t column = is_top ? op_.order.column(keys[i]) : op_.target(row_, i - top_k);
      const Key key = is_top ? keys[i] : op_.order.key(op_.logit(row_, column), column);
      float* const result =
          is_top ? &wanted.top[row_ * top_k + i] : &op_.params.output[row_ * targets + i - top_k];
      *result = in_range(column, op_.params.columns) ? logprob(key) : NAN;
      if (is_top) ids[i] = column;
    }
  }

 private:
  // Measures a token by its weight, in units small enough that a whole row's rounding does not count.
  struct ByWeight {
    const RowScores& row;
    float units;  // in the peak's weight

    KVC_HD Mass operator()(float logit) const {
      const float exponent = row.exponent(logit), weight = power_of_two(exponent) * units;
      return {uint64_t(weight), uint64_t(weight * -finite_exponent(exponent))};
    }
  };

  // Here and in merge_summaries, every squad works the same result out for itself, which needs no barrier.
  KVC_HD static float row_peak(const Scores& op, int64_t row) {
    float peak = -INFINITY;
    // These are the first reads of the summaries, so a GPU should wait for many at once.
    constexpr int kAtOnce = 8;
    const int last = int(op.segments) - 1;
    KVC_NO_UNROLL
    for (int first = Team::lane(); first <= last; first += kAtOnce * Team::kLanes) {
      for (int i = 0; i < kAtOnce; ++i)
        peak = Larger{}(peak, op.summaries(row)[std::min(first + i * Team::kLanes, last)].peak);
    }
    return Team::reduce(peak, Larger{});
  }

  KVC_HD void merge_summaries() {
    double weight = 0, moment = 0;
    int32_t rank = 0;
    KVC_NO_UNROLL
    for (int i = Team::lane(); i < int(op_.segments); i += Team::kLanes) {
      const Summary summary = op_.summaries(row_)[i];
      const float shift = exponent(summary.peak), factor = power_of_two(shift);
      weight += factor * summary.weight;
      moment += factor * (summary.moment + finite_exponent(shift) * summary.weight);
      rank += summary.at_least;
    }
    weight_ = Team::reduce(weight, Sum{});
    moment_ = Team::reduce(moment, Sum{});
    rank_ = Team::reduce(rank, Sum{});
  }

  // The `count` highest keys, or null if they need a Search.
  KVC_HD const Key* shortlisted([[maybe_unused]] int64_t count) const {
#ifdef __CUDA_ARCH__
    return Shortlist(op_, row_, workspace_).highest(count);
#else
    return nullptr;
#endif
  }

  // Not so with a NaN, +inf, nothing but -inf, or a bad setting.
  KVC_HD bool is_distribution() const { return weight_ > 0; }

  KVC_HD float exponent(float logit) const {
    const float capped = op_.cap.apply<Division::kFast>(logit);
    return (at_most(capped, weigher_.origin) - weigher_.origin) * weigher_.slope;
  }

  // The lowest key whose weight is at least `weight`, or else the peak's level. A bisection needs no inverse
  // of the cap.
  KVC_HD Key floor_weighing(float weight) const {
    const float least = log2f(weight);
    uint32_t low = 0, high = op_.order.level_of(peak_);
    while (low < high) {
      const uint32_t middle = low + (high - low) / 2;
      if (exponent(op_.order.logit_at(middle)) >= least) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return op_.order.lowest_key(low);
  }

  KVC_HD void raise_floor(Key floor) { floor_ = floor > floor_ ? floor : floor_; }

  KVC_HD void renormalise() {
    Team::sync();
    for (int64_t segment = squad(); segment < op_.segments; segment += num_squads())
      run_pass<truncate_summary>(&op_, row_, segment, floor_);
    Team::sync();
    merge_summaries();
  }

  KVC_HD void truncate(const Truncation& truncation) {
    const Order& order = op_.order;
    if (truncation.keep_top_k < op_.params.columns) {
      const int64_t count = truncation.keep_top_k;
      const Key* const keys = shortlisted(count);
      const Key floor = order.lowest_key(order.level(keys ? keys[count - 1] : search_.floor_for(count)));
      raise_floor(keys ? floor : search_.edge(floor, count, ByCount{}, true).floor);
      if (truncation.top_p < 1) renormalise();
    }
    // min_p is relative to the peak, so renormalising does not move its edge, and it can narrow top_p's
    // search.
    if (truncation.min_p > 0) raise_floor(floor_weighing(truncation.min_p));
    if (truncation.top_p < 1) {
      // Tokens this light cannot together make up even half of what top_p leaves out, so its edge is above
      // them.
      const float light = (1 - truncation.top_p) * float(weight_) / float(2 * op_.params.columns);
      raise_floor(floor_weighing(light));
      // Unless the row is flat the edge is far higher, and most of the work is in the tokens between.
      const Key guess = floor_weighing(32 * light);
      // Without the allowance for top_p's own rounding, 0.3 of ten equal tokens would be four.
      const double share = truncation.top_p * (1 - double{FLT_EPSILON});
      const float units = float(uint64_t{1} << (62 - order.column_bits));
      const Edge edge =
          search_.edge(floor_, uint64_t(share * weight_ * units) + 1, ByWeight{*this, units}, false, guess);
      // The search has weighed all that it keeps, which spares a pass over the row.
      floor_ = edge.floor;
      weight_ = double(edge.kept.size) / units;
      moment_ = -double(edge.kept.moment) / units;
    } else if (floor_ > 0) {
      renormalise();
    }
  }

  KVC_HD float logprob(Key key) const {
    if (!is_distribution()) return NAN;
    return key < floor_ ? -INFINITY
                        : op_.logprob(op_.order.logit(key), {peak_, float(weight_)}, temperature_);
  }

  const Scores& op_;
  int64_t row_;
  double temperature_;
  float peak_;
  Weigher<OptionalCap> weigher_;
  Workspace& workspace_;
  Search search_;
  Key floor_ = 0;                   // tokens under it are left out
  double weight_ = 0, moment_ = 0;  // of the others, relative to the peak
  int32_t rank_ = 0;
};

}  // namespace kvcanary::logits
