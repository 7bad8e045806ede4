#include "common/backend.h"

namespace kvcanary {

void probe(Cuda cuda);
static void probe(Cpu) {}

const char* version() { return KVC_VERSION; }

#if !KVC_WITH_CUDA
const char* cuda_version() { return ""; }
const char* cuda_architectures() { return ""; }
#endif

Status check_device(const Device& device) {
  return at_boundary([&] { dispatch(device, [](auto backend) { probe(backend); }); });
}

}  // namespace kvcanary
