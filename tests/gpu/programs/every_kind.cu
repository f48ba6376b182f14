// Uses every kind of memory and form of copy through the real runtime, and prints a line for each operation.
#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

static void check(cudaError_t error, int line) {
    if (error == cudaSuccess) return;
    fprintf(stderr, "line %d: %s\n", line, cudaGetErrorName(error));
    exit(1);
}

#define CHECK(...) check(__VA_ARGS__, __LINE__)
#define DONE(what, bytes, ...) (CHECK(__VA_ARGS__), printf("%s %zu line-%d\n", what, size_t(bytes), __LINE__))
#define UP "copy host_to_device"
#define DOWN "copy device_to_host"
#define WITHIN "copy device_to_device"

constexpr size_t MiB = 1 << 20, COUNT = 1000, BYTES = COUNT * sizeof(int);
__device__ int offset;

__global__ void scale(int *values) { values[threadIdx.x] = values[threadIdx.x] * 3 + offset; }

static void graph_memory(cudaStream_t stream) {
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    int *scratch;
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    DONE("alloc device", BYTES, cudaMallocAsync(&scratch, BYTES, stream));
    scale<<<1, COUNT, 0, stream>>>(scratch);
    DONE("free device", BYTES, cudaFreeAsync(scratch, stream));
    CHECK(cudaStreamEndCapture(stream, &graph));
    CHECK(cudaGraphInstantiateWithFlags(&executable, graph, 0));
    CHECK(cudaGraphLaunch(executable, stream));
    CHECK(cudaStreamSynchronize(stream));
}

int main() {
    std::vector<int> host(COUNT, 5);
    int *device, *pitched, *ordered, *managed, *pinned, *mapped, two = 2;
    void *own = aligned_alloc(4096, 8192);
    size_t pitch;
    cudaArray_t array;
    cudaStream_t stream;
    cudaChannelFormatDesc format = cudaCreateChannelDesc<int>();
    CHECK(cudaStreamCreate(&stream));

    DONE("alloc device", 64 * MiB, cudaMalloc(&device, 64 * MiB));  // site: largest
    DONE("alloc device", pitch * 40, cudaMallocPitch(&pitched, &pitch, 100, 40));
    DONE("alloc device", 2 * MiB, cudaMallocAsync(&ordered, 2 * MiB, stream));
    DONE("alloc device", 128 * 16 * 4, cudaMallocArray(&array, &format, 128, 16));
    DONE("alloc managed", 3 * MiB, cudaMallocManaged(&managed, 3 * MiB));
    DONE("alloc pinned", MiB, cudaMallocHost(&pinned, MiB));
    DONE("alloc pinned", BYTES, cudaHostAlloc(&mapped, BYTES, cudaHostAllocMapped));
    DONE("alloc pinned", 8192, cudaHostRegister(own, 8192, cudaHostRegisterDefault));

    DONE(UP, BYTES, cudaMemcpy(device, host.data(), BYTES, cudaMemcpyHostToDevice));
    DONE(UP, sizeof two, cudaMemcpyToSymbol(offset, &two, sizeof two));
    scale<<<1, COUNT, 0, stream>>>(device);
    DONE(WITHIN, BYTES, cudaMemcpyAsync(ordered, device, BYTES, cudaMemcpyDeviceToDevice, stream));
    DONE(DOWN, BYTES, cudaMemcpyAsync(pinned, ordered, BYTES, cudaMemcpyDefault, stream));
    CHECK(cudaStreamSynchronize(stream));
    DONE("copy host_to_host", BYTES, cudaMemcpy(mapped, pinned, BYTES, cudaMemcpyDefault));
    DONE(UP, 4000, cudaMemcpy2D(pitched, pitch, mapped, 100, 100, 40, cudaMemcpyHostToDevice));
    DONE(DOWN, 2000, cudaMemcpy2DAsync(own, 100, pitched, pitch, 100, 20, cudaMemcpyDeviceToHost, stream));
    DONE(UP, 1024, cudaMemcpy2DToArray(array, 0, 0, pinned, 512, 512, 2, cudaMemcpyHostToDevice));
    DONE(DOWN, 512, cudaMemcpy2DFromArray(host.data(), 512, array, 0, 0, 512, 1, cudaMemcpyDeviceToHost));
    DONE(WITHIN, 777, cudaMemcpyPeer(ordered, 0, device, 0, 777));
    cudaMemcpy3DParms box = {};
    box.srcPtr = make_cudaPitchedPtr(pinned, 512, 512, 4);
    box.dstPtr = make_cudaPitchedPtr(device, 512, 512, 4);
    box.extent = make_cudaExtent(100, 3, 2);
    box.kind = cudaMemcpyHostToDevice;
    DONE(UP, 600, cudaMemcpy3D(&box));
#if CUDART_VERSION >= 13000
    void *to[] = {device, ordered};
    const void *from[] = {pinned, mapped};
    size_t sizes[] = {301, 302};
    cudaMemcpyAttributes order = {};
    order.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
    DONE(UP, 301, cudaMemcpyBatchAsync(to, from, sizes, 2, order, stream));
    DONE(UP, 302, cudaSuccess);
    cudaMemLocation gpu = {cudaMemLocationTypeDevice, 0};
    CHECK(cudaMemAdvise(managed, MiB, cudaMemAdviseSetReadMostly, gpu));
    CHECK(cudaMemPrefetchAsync(managed, MiB, gpu, 0, stream));
#endif
    CHECK(cudaDeviceSynchronize());
    printf("result %d %d\n", host[0], static_cast<int *>(own)[499]);

    DONE("free device", 64 * MiB, cudaFree(device));
    DONE("free device", 2 * MiB, cudaFreeAsync(ordered, stream));
    DONE("free device", 128 * 16 * 4, cudaFreeArray(array));
    DONE("free managed", 3 * MiB, cudaFree(managed));
    DONE("free pinned", MiB, cudaFreeHost(pinned));
    DONE("free pinned", BYTES, cudaFreeHost(mapped));
    DONE("free pinned", 8192, cudaHostUnregister(own));
    graph_memory(stream);
    return 0;
}
