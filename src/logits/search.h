// Finds a row's likeliest tokens, by number or by probability, without sorting the row.
//
// A whole team makes each call, with the same arguments, and every member gets the same result. A call starts
// with a barrier before it touches the workspace, so calls may follow one another freely.
#pragma once

#include <type_traits>

#include "logits/segment.h"

namespace kvcanary::logits {

// A team's shared memory.
struct Workspace {
  static constexpr int kGroups = 32, kCells = kGroups * kGroups, kMostPicked = 128;
  alignas(16) uint64_t cells[kCells];  // a histogram, or keys
  uint64_t moments[kCells];            // a second histogram
  uint64_t group_totals[kGroups];
  Key picked[kMostPicked];  // by a Shortlist
  uint32_t collected[2];
};

// A bitonic sort, highest first. All its comparisons point one way, so the keys that a power of two would add
// act as the lowest and need not exist.
KVC_HD void sort_keys(Key* keys, uint32_t count) {
  for (uint32_t half = 1; half < count; half *= 2) {
    for (uint32_t stride = half; stride > 0; stride /= 2) {
      const uint32_t partner_bits = stride == half ? 2 * half - 1 : stride;
      Team::sync();
      for (uint32_t pair = Team::member();; pair += Team::size()) {
        const uint32_t first = 2 * pair - (pair & (stride - 1)), second = first ^ partner_bits;
        if (first >= count) break;
        if (second >= count) continue;
        const Key a = keys[first], b = keys[second];
        keys[first] = a > b ? a : b;
        keys[second] = a > b ? b : a;
      }
    }
  }
  Team::sync();
}

// Of some tokens. A search goes by the size, and only sums the moment.
struct Mass {
  uint64_t size, moment;
};

// Measures every token as 1.
struct ByCount {
  KVC_HD Mass operator()(float) const { return {1, 0}; }
};

struct Edge {
  Key floor;
  Mass kept;  // of the tokens at or above it, unless it was found with ties
};

class Search {
 public:
  KVC_HD Search(const Scores& op, int64_t row, float peak, Workspace& workspace)
      : op_(op), row_(row), ceiling_(op.order.key(peak, 0)), workspace_(workspace) {}

  // A key with at least `count` tokens at or above it, and usually few more. It reads no logit: each segment
  // has a token at its peak.
  KVC_HD Key floor_for(int64_t count) const {
    const int candidates = int(std::min(op_.segments, int64_t{Workspace::kCells}));
    if (count > candidates) return 0;
    Team::sync();
    for (int cell = Team::member(); cell < candidates; cell += Team::size()) {
      Key best = 0;
      for (int64_t segment = cell; segment < op_.segments; segment += candidates) {
        const Key at_least = op_.order.key(op_.summaries(row_)[segment].peak, last_column(segment));
        best = at_least > best ? at_least : best;
      }
      workspace_.cells[cell] = best;
    }
    sort_keys(workspace_.cells, candidates);
    return workspace_.cells[count - 1];
  }

  // The highest key such that the tokens at or above it measure at least `goal`, or `floor` if those at or
  // above that do not. Tokens under `guess` are measured only if the others fall short. With `with_ties` the
  // result is the lowest key of its level, and `floor` and `guess` must be such keys too.
  //
  // Each round narrows the range to one cell of a histogram. Measures are integers, so the order in which
  // lanes add them changes nothing.
  template <class Measure>
  KVC_HD Edge edge(Key floor, uint64_t goal, Measure measure, bool with_ties = false, Key guess = 0) const {
    constexpr bool kHasMoments = !std::is_same_v<Measure, ByCount>;
    const uint64_t whole_goal = goal;
    uint64_t moment = 0;  // this member's part of what lies above the range
    bool is_reached = true;
    const Key precision = with_ties ? op_.order.keys_per_level() : 1;
    KeyRange range = {guess > floor ? guess : floor, ceiling_};
    while (range.high - floor >= precision) {
      // Cells are counted down from the top of a level, so none holds parts of two levels.
      int shift = 0;
      while ((range.high - range.low) >> shift >= Workspace::kCells) ++shift;
      Team::sync();
      for (int cell = Team::member(); cell < Workspace::kCells; cell += Team::size()) {
        workspace_.cells[cell] = 0;
        if constexpr (kHasMoments) workspace_.moments[cell] = 0;
      }
      Team::sync();
      for_tokens(range, [&](Key key, float logit) {
        const Mass mass = measure(logit);
        Team::add(&workspace_.cells[(range.high - key) >> shift], mass.size);
        if constexpr (kHasMoments) Team::add(&workspace_.moments[(range.high - key) >> shift], mass.moment);
      });
      const int cell = cell_that_reaches(goal);
      for (int above = Team::member(); kHasMoments && above < cell; above += Team::size())
        moment += workspace_.moments[above];
      is_reached = cell < Workspace::kCells;
      if (!is_reached) {
        if (range.low == floor) break;
        range = {floor, range.low - 1};
        continue;
      }
      range.high -= Key(cell) << shift;
      const Key reach = (Key{1} << shift) - 1;
      if (range.high - range.low > reach) range.low = range.high - reach;
      floor = range.low;
    }
    const Mass last = is_reached ? measure(op_.order.logit(floor)) : Mass{};
    return {floor & ~(precision - 1),
            {whole_goal - goal + last.size, kHasMoments ? team_total(moment) + last.moment : 0}};
  }

  // The `count` highest keys, highest first. They lie in the workspace, or in `room` if they are too many.
  KVC_HD const Key* highest(uint32_t count, Key* room) const {
    // Past this many candidates, a search for the exact edge is quicker than the sort.
    constexpr uint32_t kMostCandidates = 256;
    const uint32_t capacity = count > kMostCandidates ? count : kMostCandidates;
    Key* const keys = capacity <= Workspace::kCells ? workspace_.cells : room;
    const Key floor = floor_for(count);
    uint32_t found = collect(floor, keys, capacity);
    if (found > capacity) {
      collect(edge(floor, count, ByCount{}).floor, keys, capacity);
      found = count;
    }
    sort_keys(keys, found);
    return keys;
  }

 private:
  KVC_HD int64_t last_column(int64_t segment) const {
    return segment * kSegment + op_.segment_length(segment) - 1;
  }

  KVC_HD bool may_hold(int64_t segment, KeyRange range) const {
    const Order& order = op_.order;
    const int64_t first = segment * kSegment;
    if (order.key(op_.summaries(row_)[segment].peak, first) < range.low) return false;
    // Within one level, a range of keys is a range of columns.
    return order.level(range.low) != order.level(range.high) ||
           (first <= order.column(range.low) && last_column(segment) >= order.column(range.high));
  }

  // Some member calls `visit(key, logit)` for each token in `range`.
  template <class Visit>
  KVC_HD void for_tokens(KeyRange range, Visit visit) const {
    const float low = op_.order.logit(range.low), high = op_.order.logit(range.high);
    for (int64_t segment = squad(); segment < op_.segments; segment += num_squads()) {
      if (!may_hold(segment, range)) continue;
      const ItemSet items = run_pass<items_between>(&op_, row_, segment, low, high);
      for (int word = 0; word < ItemSet::kWords; ++word) {
        for (uint32_t bits = items.words[word]; bits; bits &= bits - 1) {
          const int64_t column = segment * kSegment + Share::place(word * 32 + lowest_bit(bits));
          if (column >= op_.params.columns) break;
          const float logit = op_.logit(row_, column);
          const Key key = op_.order.key(logit, column);
          if (key >= range.low && key <= range.high) visit(key, logit);
        }
      }
      Team::sync_squad();
    }
  }

  KVC_HD static int lowest_bit(uint32_t bits) {
#ifdef __CUDA_ARCH__
    return __ffs(bits) - 1;
#else
    return __builtin_ctz(bits);
#endif
  }

  // The first cell at which the histogram's running total reaches `goal`, or kCells. Takes the cells before
  // it off the goal.
  KVC_HD int cell_that_reaches(uint64_t& goal) const {
    constexpr int kGroups = Workspace::kGroups;
    Team::sync();
    for (int group = Team::member(); group < kGroups; group += Team::size()) {
      uint64_t total = 0;
      // Each lane starts at a different place, or all would meet in one bank of shared memory.
      for (int i = 0; i < kGroups; ++i)
        total += workspace_.cells[group * kGroups + (i + Team::lane()) % kGroups];
      workspace_.group_totals[group] = total;
    }
    Team::sync();
    int group = 0;
    while (group < kGroups && workspace_.group_totals[group] < goal) goal -= workspace_.group_totals[group++];
    if (group == kGroups) return Workspace::kCells;
    int cell = group * kGroups;
    while (workspace_.cells[cell] < goal) goal -= workspace_.cells[cell++];
    return cell;
  }

  KVC_HD uint64_t team_total(uint64_t own) const {
    uint64_t* const total = workspace_.group_totals;
    own = Team::reduce(own, Sum{});
    Team::sync();
    if (Team::member() == 0) *total = 0;
    Team::sync();
    if (Team::lane() == 0) Team::add(total, own);
    Team::sync();
    return *total;
  }

  // How many keys are at or above `floor`. As many as fit go to `keys`, in any order.
  KVC_HD uint32_t collect(Key floor, Key* keys, uint32_t capacity) const {
    Team::sync();
    if (Team::member() == 0) workspace_.collected[0] = 0;
    Team::sync();
    for_tokens({floor, ceiling_}, [&](Key key, float) {
      const uint32_t at = Team::take_ticket(&workspace_.collected[0]);
      if (at < capacity) keys[at] = key;
    });
    Team::sync();
    return workspace_.collected[0];
  }

  const Scores& op_;
  int64_t row_;
  Key ceiling_;  // the top of the peak's level
  Workspace& workspace_;
};

}  // namespace kvcanary::logits
