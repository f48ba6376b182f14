// Managed ranges of different sizes, each used in another way, for CUPTI's counters.
#include <cstdio>

__global__ void sweep(unsigned *data, size_t count, size_t step, bool writes, unsigned *sink) {
    unsigned sum = 0;
    for (size_t index = blockIdx.x * blockDim.x + threadIdx.x; index < count; index += gridDim.x * blockDim.x) {
        size_t at = index * step % count;
        if (writes) data[at] = index;
        else sum += data[at];
    }
    atomicAdd(sink, sum);
}

static unsigned *sink, host_sum;

static void use(size_t mebibytes, size_t step, int rounds, bool host_writes, bool gpu_writes) {
    unsigned *data;
    size_t count = (mebibytes << 20) / sizeof *data;
    cudaMallocManaged(&data, count * sizeof *data);
    for (int round = 0; round < rounds; round++) {
        for (size_t index = 0; index < count; index += 256) {
            if (host_writes || round == 0) data[index] = 1;
            else host_sum += data[index];
        }
        sweep<<<128, 256>>>(data, count, step, gpu_writes, sink);
        cudaDeviceSynchronize();
    }
    cudaFree(data);
}

int main() {
    cudaMalloc(&sink, sizeof *sink);
    use(128, 1, 1, true, false);        // streamed once
    use(64, 7654321, 1, true, false);   // read at random
    use(32, 1, 8, false, false);        // read by both sides in turn
    use(24, 1, 8, true, false);         // written by the host, read by the GPU
    use(20, 1, 8, true, true);          // written by both
    printf("%u\n", host_sum);
    return cudaGetLastError();
}
