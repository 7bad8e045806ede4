// What the Guard keeps of each slot's bytes: every row's digest or, where those would take too much memory,
// its low 16 bits (a tag) and a checksum for each group of rows.
#pragma once

#include "common/portable.h"

namespace kvcanary::guard {

constexpr int kMaxGroups = 16;
// A checksum's low 16 bits follow from its rows' tags, so only the rest is kept.
constexpr int kTagsPerChecksum = 3;
constexpr uint64_t kTagMask = 0xFFFF;

// A checksum is the XOR of these. The odd factor keeps two rows from changing places unseen.
KVC_HD uint64_t checksum_factor(int source) { return 2 * uint64_t(source) + 1; }
KVC_HD uint64_t checksum_term(int source, uint64_t digest) { return digest * checksum_factor(source); }

struct Digests {
  void* table;
  const uint8_t* group_of;  // by source
  uint32_t num_sources;
  uint32_t num_groups;  // 0: whole digests

  KVC_HD bool are_tags() const { return num_groups != 0; }
  KVC_HD int64_t bytes_per_slot() const {
    return are_tags() ? 2 * (num_sources + kTagsPerChecksum * num_groups) : 8 * num_sources;
  }
  KVC_HD char* of_slot(int64_t slot) const { return static_cast<char*>(table) + slot * bytes_per_slot(); }

  // The digest, or the tag.
  KVC_HD uint64_t stored(int64_t slot, int source) const {
    return are_tags() ? tags(slot)[source] : whole(slot)[source];
  }
  KVC_HD uint64_t kept_part(uint64_t digest) const { return are_tags() ? digest & kTagMask : digest; }
  KVC_HD bool matches(int64_t slot, int source, uint64_t digest) const {
    return stored(slot, source) == kept_part(digest);
  }
  KVC_HD void store(int64_t slot, int source, uint64_t digest) const {
    if (are_tags()) {
      tags(slot)[source] = uint16_t(digest);
    } else {
      whole(slot)[source] = digest;
    }
  }

  KVC_HD uint64_t checksum(int64_t slot, uint32_t group) const {
    const uint16_t* parts = checksum_parts(slot, group);
    return uint64_t{parts[0]} << 16 | uint64_t{parts[1]} << 32 | uint64_t{parts[2]} << 48;
  }
  KVC_HD bool checksum_matches(int64_t slot, uint32_t group, uint64_t value) const {
    return checksum(slot, group) == (value & ~kTagMask);
  }
  KVC_HD void store_checksum(int64_t slot, uint32_t group, uint64_t value) const {
    for (int part = 0; part < kTagsPerChecksum; ++part)
      checksum_parts(slot, group)[part] = uint16_t(value >> 16 * (part + 1));
  }

 private:
  KVC_HD uint64_t* whole(int64_t slot) const { return reinterpret_cast<uint64_t*>(of_slot(slot)); }
  KVC_HD uint16_t* tags(int64_t slot) const { return reinterpret_cast<uint16_t*>(of_slot(slot)); }
  KVC_HD uint16_t* checksum_parts(int64_t slot, uint32_t group) const {
    return tags(slot) + num_sources + kTagsPerChecksum * group;
  }
};

}  // namespace kvcanary::guard
