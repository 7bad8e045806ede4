// A step's mailbox: the host memory through which its verdict arrives. A header, then a ring of entries.
#pragma once

#include <algorithm>
#include <bit>
#include <new>

#include "common/portable.h"

namespace kvcanary::guard {

struct alignas(16) FinishedCall {
  uint64_t number;  // 0: none yet
  int64_t step;
};

struct alignas(64) MailboxHeader {
  FinishedCall finished;  // stored last. A clean step stores nothing else
  uint64_t written;
  uint64_t overflowed_call;  // the latest that found too little room
  uint64_t taken;            // the host's
};

struct MailboxEntry {
  // In place of a position:
  static constexpr int64_t kPages = -1;     // `value` has a bit for each of the 64 pages from `id` on
  static constexpr int64_t kNotOk = -2;     // the call found something, though maybe in no request's pages
  static constexpr int64_t kByteDate = -3;  // `value` dates the changed bytes that request `id` reads

  uint64_t call;
  int64_t position;
  int64_t id;     // the request
  int64_t value;  // its last good step
};

struct Mailbox {
  MailboxHeader* header;
  uint64_t capacity;
  bool keeps_unread;  // for a step in a graph, which may be replayed before its verdict is read

  KVC_HD MailboxEntry& entry(uint64_t sequence) const {
    return reinterpret_cast<MailboxEntry*>(header + 1)[sequence % capacity];
  }
};

// A power of two, so that mailboxes can be reused for batches of other sizes.
inline uint64_t mailbox_bytes(uint64_t entries) {
  return std::bit_ceil(sizeof(MailboxHeader) + std::max<uint64_t>(entries, 100) * sizeof(MailboxEntry));
}

inline Mailbox mailbox_in(void* memory, uint64_t bytes, bool keeps_unread) {
  return {new (memory) MailboxHeader{}, (bytes - sizeof(MailboxHeader)) / sizeof(MailboxEntry), keeps_unread};
}

}  // namespace kvcanary::guard
