// Describes one tensor of a KV cache, such as layer 3's V.
#pragma once

#include "kvcanary/core.h"

namespace kvcanary {

// How to recognise NaN and Inf. kNone is for integers and packed bytes.
enum class FloatFormat : int32_t { kNone = 0, kF64, kF32, kF16, kBF16, kF8E4M3, kF8E5M2, kF8Fnuz, kF8E8M0 };

constexpr int kMaxSlotDims = 6;

// A view [num_pages, page_size, shape...]. A slot's bytes are its elements in row-major order, whatever the
// strides. All strides are in bytes.
struct Source {
  uint64_t struct_size = sizeof(Source);
  const void* data = nullptr;
  int64_t num_pages = 0;
  int64_t page_size = 1;
  int64_t page_stride = 0;
  int64_t slot_stride = 0;
  int64_t element_bytes = 1;
  FloatFormat format = FloatFormat::kNone;
  int32_t ndim = 0;
  int64_t shape[kMaxSlotDims] = {};
  int64_t strides[kMaxSlotDims] = {};
};

}  // namespace kvcanary
