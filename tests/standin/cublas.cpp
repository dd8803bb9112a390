// Enough cuBLAS for linear layers to run. Like any other kernel here, a product computes nothing.
// The C calling convention lets each function leave out the trailing arguments that it ignores.

namespace standin {
namespace {

constexpr int kCublasSuccess = 0;

} // namespace
} // namespace standin

#define STANDIN_CUBLAS_IGNORES(name) \
  int name() {                       \
    return standin::kCublasSuccess;  \
  }

extern "C" {

STANDIN_CUBLAS_IGNORES(cublasDestroy_v2)
STANDIN_CUBLAS_IGNORES(cublasSetMathMode)
STANDIN_CUBLAS_IGNORES(cublasSetPointerMode_v2)
STANDIN_CUBLAS_IGNORES(cublasSetSmCountTarget)
STANDIN_CUBLAS_IGNORES(cublasSetStream_v2)
STANDIN_CUBLAS_IGNORES(cublasSetWorkspace_v2)

STANDIN_CUBLAS_IGNORES(cublasDgemmStridedBatched)
STANDIN_CUBLAS_IGNORES(cublasDgemm_v2)
STANDIN_CUBLAS_IGNORES(cublasGemmEx)
STANDIN_CUBLAS_IGNORES(cublasGemmStridedBatchedEx)
STANDIN_CUBLAS_IGNORES(cublasLtMatmul)
STANDIN_CUBLAS_IGNORES(cublasSdot_v2)
STANDIN_CUBLAS_IGNORES(cublasSgemmEx)
STANDIN_CUBLAS_IGNORES(cublasSgemmStridedBatched)
STANDIN_CUBLAS_IGNORES(cublasSgemm_v2)
STANDIN_CUBLAS_IGNORES(cublasSgemv_v2)

int cublasCreate_v2(void** handle) {
  static char onlyHandle;
  *handle = &onlyHandle;
  return standin::kCublasSuccess;
}

int cublasGetMathMode(void* /*handle*/, int* mode) {
  *mode = 0;
  return standin::kCublasSuccess;
}

int cublasGetPointerMode_v2(void* /*handle*/, int* mode) {
  *mode = 0;
  return standin::kCublasSuccess;
}

int cublasLtMatmulAlgoGetHeuristic(
    void* /*handle*/,
    void* /*operation*/,
    void* /*layoutA*/,
    void* /*layoutB*/,
    void* /*layoutC*/,
    void* /*layoutD*/,
    void* /*preference*/,
    int /*requested*/,
    void* /*results*/,
    int* found) {
  *found = 1;
  return standin::kCublasSuccess;
}

} // extern "C"
