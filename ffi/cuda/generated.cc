// Runs generated kernels through the driver, which the runtime cannot do before CUDA 12.8.
#include "cuda/generated.h"

#include <cuda.h>
#include <cuda_runtime.h>
#include <dlfcn.h>

#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

#include "ops/generated/idle.h"

namespace jaxdense::cuda {
namespace {

// The module must import without a driver, so it cannot link to one.
template <class Function>
Function DriverSymbol(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* const symbol = driver ? dlsym(driver, name) : nullptr;
  if (!symbol) throw std::runtime_error(std::string("the CUDA driver lacks ") + name);
  return reinterpret_cast<Function>(symbol);
}

#define JAXDENSE_DRIVER(name)                                          \
  [] {                                                                 \
    static const auto function = DriverSymbol<decltype(&name)>(#name); \
    return function;                                                   \
  }()

void Check(CUresult status) {
  if (status == CUDA_SUCCESS) return;
  const char* message = "unknown error";
  JAXDENSE_DRIVER(cuGetErrorString)(status, &message);
  throw std::runtime_error(std::string("CUDA: ") + message);
}

// The kernel in the current context. It is never unloaded: a CUDA graph may hold it.
CUfunction Loaded(const GeneratedCode& code) {
  static std::mutex mutex;
  static std::map<CUcontext, std::map<std::string, CUfunction, std::less<>>> loaded;
  CUcontext context;
  Check(JAXDENSE_DRIVER(cuCtxGetCurrent)(&context));
  const std::lock_guard lock(mutex);
  auto& functions = loaded[context];
  if (const auto found = functions.find(code.digest); found != functions.end())
    return found->second;

  CUmodule module;
  CUfunction function;
  Check(JAXDENSE_DRIVER(cuModuleLoadData)(&module, std::string(code.bytes).c_str()));
  Check(JAXDENSE_DRIVER(cuModuleGetFunction)(&function, module, std::string(code.entry).c_str()));
  Check(JAXDENSE_DRIVER(cuFuncSetAttribute)(
      function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, code.shared_bytes));
  // For clusters of more than eight. A GPU without them refuses, and no plan asks it for one.
  JAXDENSE_DRIVER(cuFuncSetAttribute)
  (function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
  return functions[std::string(code.digest)] = function;
}

struct Launch {
  CUlaunchAttribute attribute{};
  CUlaunchConfig config{};

  Launch(int64_t blocks, int threads, int cluster, int shared_bytes, CUstream stream) {
    attribute.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attribute.value.clusterDim = {static_cast<unsigned>(cluster), 1, 1};
    config = {static_cast<unsigned>(blocks),
              1,
              1,
              static_cast<unsigned>(threads),
              1,
              1,
              static_cast<unsigned>(shared_bytes),
              stream,
              &attribute,
              cluster > 1};
  }

  // The driver then runs all blocks at once, or refuses the launch.
  void Cooperate() {
    attribute.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
    attribute.value.cooperative = 1;
    config.numAttrs = 1;
  }
};

void Encode(const TensorLayout& layout, TensorMap& map) {
  const cuuint32_t width = ByteWidth(layout.dtype);
  const CUtensorMapDataType type = layout.rounds ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                   : width == 4  ? CU_TENSOR_MAP_DATA_TYPE_UINT32
                                                 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  const cuuint64_t columns = layout.columns, rows = layout.rows, groups = layout.groups;
  const cuuint64_t sizes[] = {columns, rows, groups};
  const cuuint64_t strides[] = {columns * width, rows * columns * width};
  const cuuint32_t box[] = {128 / width, static_cast<cuuint32_t>(layout.box_rows), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  Check(JAXDENSE_DRIVER(cuTensorMapEncodeTiled)(
      reinterpret_cast<CUtensorMap*>(&map), type, 3, layout.data, sizes, strides, box, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
}

}  // namespace

OnDevice::OnDevice(int ordinal) {
  CUdevice device;
  CUcontext context;
  Check(JAXDENSE_DRIVER(cuCtxGetCurrent)(&before_));
  Check(JAXDENSE_DRIVER(cuDeviceGet)(&device, ordinal));
  Check(JAXDENSE_DRIVER(cuDevicePrimaryCtxRetain)(&context, device));
  Check(JAXDENSE_DRIVER(cuCtxSetCurrent)(context));
}

OnDevice::~OnDevice() { JAXDENSE_DRIVER(cuCtxSetCurrent)(before_); }

void Preload(const GeneratedCode& code, int ordinal) {
  const OnDevice device(ordinal);
  Loaded(code);
}

int ClustersAtOnce(const GeneratedCode& code, int ordinal, int cluster) {
  const OnDevice device(ordinal);
  const Launch launch(cluster, 32, cluster, code.shared_bytes, nullptr);
  int count = 0;
  const CUresult status =
      JAXDENSE_DRIVER(cuOccupancyMaxActiveClusters)(&count, Loaded(code), &launch.config);
  if (status != CUDA_ERROR_INVALID_CLUSTER_SIZE) Check(status);
  return count;
}

void Run(const GeneratedArgs& args, cudaStream_t stream) {
  Launch launch(args.blocks, args.threads, args.cluster, args.code.shared_bytes, stream);
  if (args.together > 1) launch.Cooperate();
  std::vector<TensorMap> argument = args.Argument(Encode);
  void* arguments[] = {argument.data()};
  Check(JAXDENSE_DRIVER(cuLaunchKernelEx)(&launch.config, Loaded(args.code), arguments, nullptr));
}

// XLA may refuse a call that adds nothing to a graph, so this one adds a node that does nothing.
void Run(const IdleArgs&, cudaStream_t stream) {
  // The forms that every driver has. CUDA 13's headers declare only later ones.
  static const auto describe =
      DriverSymbol<CUresult (*)(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*,
                                const CUgraphNode**, size_t*)>("cuStreamGetCaptureInfo_v2");
  static const auto go_on_from =
      DriverSymbol<CUresult (*)(CUstream, CUgraphNode*, size_t, unsigned)>(
          "cuStreamUpdateCaptureDependencies");
  CUstreamCaptureStatus status;
  CUgraph graph;
  const CUgraphNode* before;
  size_t count;
  Check(describe(stream, &status, nullptr, &graph, &before, &count));
  if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return;
  CUgraphNode node;
  Check(JAXDENSE_DRIVER(cuGraphAddEmptyNode)(&node, graph, before, count));
  Check(go_on_from(stream, &node, 1, CU_STREAM_SET_CAPTURE_DEPENDENCIES));
}

}  // namespace jaxdense::cuda
