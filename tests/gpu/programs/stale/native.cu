// Batched cuBLAS over pointer arrays, kernels with each kind of on-chip memory, and one buffer that is forgotten.
#include <cublas_v2.h>

#include <cstdio>

constexpr int kSide = 1024, kBatch = 4, kSteps = 100;
constexpr size_t kBytes = size_t(kSide) * kSide * sizeof(float);

__constant__ float weights[64];

extern "C" __global__ void tiled(float* values) {
    __shared__ float tile[4096];
    for (int at = threadIdx.x; at < 4096; at += blockDim.x) tile[at] = values[at] * weights[at % 64];
    __syncthreads();
    values[threadIdx.x] = tile[4095 - threadIdx.x];
}

extern "C" __global__ void framed(float* values, int stride) {
    float frame[512];
    for (int at = 0; at < 512; at++) frame[at] = values[at] + at;
    values[threadIdx.x] = frame[threadIdx.x * stride % 512];
}

int main() {
    float *forgotten, *work, *matrices[3 * kBatch], **table, one = 1, zero = 0;
    cudaMalloc(&forgotten, 64 << 20);  // site: stale
    cudaMalloc(&work, 16 << 20);
    for (auto& matrix : matrices) cudaMalloc(&matrix, kBytes);
    cudaMalloc(&table, sizeof matrices);
    cudaMemcpy(table, matrices, sizeof matrices, cudaMemcpyHostToDevice);
    cublasHandle_t handle;
    cublasCreate(&handle);
    framed<<<1, 256>>>(forgotten, 3);
    for (int step = 0; step < kSteps; step++) {
        cublasSgemmBatched(handle, CUBLAS_OP_N, CUBLAS_OP_N, kSide, kSide, kSide, &one, table, kSide, table + kBatch, kSide,
                           &zero, table + 2 * kBatch, kSide, kBatch);
        tiled<<<1, 256>>>(work);
    }
    int blocks[2];
    cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks[0], tiled, 256, 0);
    cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks[1], framed, 256, 0);
    std::printf("tiled %d\nframed %d\n", blocks[0], blocks[1]);
    return cudaDeviceSynchronize();
}
