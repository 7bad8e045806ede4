#include "common/launch.cuh"
#include "compat/context.h"

namespace kvcanary {
namespace {

static_assert(sizeof(LayoutBatch) + sizeof(Layout*) <= 4096, "the portable limit on a kernel's arguments");

__global__ void store_layouts_kernel(const __grid_constant__ LayoutBatch batch, Layout* target) {
  if (threadIdx.x < batch.count) target[threadIdx.x] = batch.items[threadIdx.x];
}

}  // namespace

void store_layouts(Cuda cuda, const LayoutBatch& batch, Layout* target) {
  launch<store_layouts_kernel>(cuda, {1, LayoutBatch::kCapacity}, batch, target);
}

}  // namespace kvcanary
