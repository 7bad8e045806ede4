#include <kvcanary/kvcanary.h>
#include <pybind11/pybind11.h>

namespace {

float softcap(float value, double cap) {
  kvcanary::SoftcapParams params;
  params.rows = params.columns = 1;
  params.input = params.output = &value;
  params.cap = cap;
  if (kvcanary::softcap(params, kvcanary::Device{}) != kvcanary::Status::kOk)
    throw pybind11::value_error(kvcanary::last_error());
  return value;
}

}  // namespace

PYBIND11_MODULE(capped, module) {
  module.def("kvcanary_version", kvcanary::version);
  module.def("softcap", softcap);
}
