// jaxdense._cuda: hands the CUDA handlers to Python. It imports without a GPU or a driver.
#include <nanobind/stl/string_view.h>

#include "cuda/generated.h"
#include "cuda/kernels.h"
#include "cuda/loading.h"

namespace jaxdense {
namespace {

// XLA makes the buffers' device current before it calls a handler, so no handler chooses one.
struct Cuda {
  using Context = ffi::PlatformStream<cudaStream_t>;
  static constexpr std::initializer_list<ffi::Traits> kTraits = {ffi::Traits::kCmdBufferCompatible};

  template <class Args>
  static void Run(const Call&, const Args& args, cudaStream_t stream) {
    cuda::Run(args, stream);
  }
};

// The driver's CUDA version and the device's compute capability; zeros where they cannot be read.
nanobind::tuple DescribeDevice(int ordinal) {
  int driver = 0, major = 0, minor = 0;
  cudaDriverGetVersion(&driver);
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, ordinal);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, ordinal);
  return nanobind::make_tuple(driver, nanobind::make_tuple(major, minor));
}

// The multiprocessors, a block's shared memory, and the memory's peak in bytes per microsecond.
nanobind::tuple DeviceSizes(int ordinal) {
  const auto size = [&](cudaDeviceAttr attribute) {
    int value = 0;
    cudaDeviceGetAttribute(&value, attribute, ordinal);
    return value;
  };
  const double transfers = 2 * size(cudaDevAttrMemoryClockRate) / 1e3;  // the clock is in kHz
  return nanobind::make_tuple(size(cudaDevAttrMultiProcessorCount),
                              size(cudaDevAttrMaxSharedMemoryPerBlockOptin),
                              transfers * size(cudaDevAttrGlobalMemoryBusWidth) / 8);
}

// Returns how many kernels there are.
int LoadGeneralKernels(int ordinal) {
  const cuda::OnDevice device(ordinal);
  for (const auto load : cuda::Loaders()) load();
  return cuda::Loaders().size();
}

// Calls function(code, rest...) for Python, which gives the code's four fields first.
template <class Result, class... Rest>
auto WithCode(Result (*function)(const GeneratedCode&, Rest...)) {
  return [function](std::string_view digest, std::string_view entry, nanobind::bytes bytes,
                    int shared_bytes, Rest... rest) {
    return function({digest, entry, {bytes.c_str(), bytes.size()}, shared_bytes}, rest...);
  };
}

}  // namespace

NB_MODULE(_cuda, module) {
  cuda::AddHandlers<Cuda>(module);
  module.attr("runtime_version") = CUDART_VERSION;
  module.attr("architectures") = JAXDENSE_ARCHITECTURES;
  module.def("describe_device", DescribeDevice);
  module.def("device_sizes", DeviceSizes);
  module.def("load_general_kernels", LoadGeneralKernels);
  module.def("preload", WithCode(cuda::Preload));
  module.def("clusters_at_once", WithCode(cuda::ClustersAtOnce));
}

}  // namespace jaxdense
