// The scrub's schedule: which rows of a slot are hashed at which turn of its cycle.
#pragma once

#include "common/divisor.h"

namespace kvcanary::guard {

// The slots of this many consecutive positions are at the same turn, and divide its work between them.
constexpr int kRunLength = 16;
constexpr int kTurnBits = 12, kBundleBits = 10;
constexpr int kNoBundle = -1;

// Some of the sources, cut into bundles. A slot has each bundle hashed once a cycle, and at most one a turn.
struct Rotation {
  const uint16_t* sources;  // the second rotation's follow the first's
  uint32_t num_sources, bundle_size, num_bundles;
  // False for sources that interleave their slots: a whole run then takes the same bundle at the same turn,
  // which costs no more memory traffic than one of its slots would.
  bool staggered;
  // Where the Guard keeps tags, this many bundles in a row share a checksum.
  Divisor bundles_per_group;
  uint32_t first_group, num_groups;
  uint64_t* running_checksums;  // by slot: of the rows hashed so far in its current group
  uint64_t* samples;            // this call's
  uint32_t sample_capacity;

  // The source at this place in a bundle, or -1 past the end of the last.
  KVC_HD int source_in(uint32_t bundle, uint32_t nth) const {
    const uint32_t index = bundle * bundle_size + nth;
    return index < num_sources ? sources[index] : -1;
  }
};

constexpr int kRotations = 2;

struct Schedule {
  bool scrubs;
  Divisor cycle;                   // in turns
  Rotation rotations[kRotations];  // the second is empty unless the sources are of both kinds

  // A run has kRunLength x num_bundles pieces of work. They are dealt out evenly over the turns, going round
  // the slots, and each slot starts at another bundle. So a few turns reach every slot, and a few every
  // bundle.
  KVC_HD int bundle_at(const Rotation& rotation, uint32_t turn, int32_t position) const {
    const uint32_t bundles = rotation.num_bundles, pieces = kRunLength * bundles;
    const uint32_t begin = cycle.quotient(turn * pieces), end = cycle.quotient((turn + 1) * pieces);
    // The position's low bits reversed, so that one turn's slots lie far apart.
    const uint32_t order = rotation.staggered ? 0xF7B3D591E6A2C480ull >> 4 * (position & 15) & 15 : 0;
    const uint32_t piece = begin + ((order - begin) & 15);
    if (piece >= end) return kNoBundle;
    const int bundle = int(piece / kRunLength) - int(order * bundles / kRunLength);
    return bundle < 0 ? bundle + int(bundles) : bundle;
  }
  static_assert(kRunLength == 16, "bundle_at reverses four bits");

  // False where a slot has so few rows that some turns leave a run out.
  KVC_HD bool samples_every_run() const {
    return scrubs && rotations[0].staggered && kRunLength * rotations[0].num_bundles >= cycle.value;
  }
};

}  // namespace kvcanary::guard
