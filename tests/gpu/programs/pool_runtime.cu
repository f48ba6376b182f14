// The pool beneath the real runtime: a reset, a sticky error that only an allocation can reveal, and a free at exit.
#include <cuda_runtime.h>
#include <unistd.h>

#include <cstdio>

#define SHOW(call) std::printf("%s = %d\n", #call, int(call))

__global__ void store(int* target, int value) { *target = value; }

struct Owner {
    void* memory = nullptr;
    ~Owner() { cudaFree(memory); }
} freed_at_exit;

int main() {
    for (size_t size : {size_t(256), size_t(6) << 20}) {
        int *stale, *spare, *fresh, value = 0;
        SHOW(cudaMalloc(&spare, size));
        SHOW(cudaMalloc(&stale, size));
        SHOW(cudaFree(spare));
        SHOW(cudaDeviceReset());
        SHOW(cudaFree(stale));
        SHOW(cudaGetLastError());
        SHOW(cudaMalloc(&fresh, size));
        store<<<1, 1>>>(fresh, 17);
        SHOW(cudaMemcpy(&value, fresh, sizeof value, cudaMemcpyDeviceToHost));
        SHOW(value);
        cudaPointerAttributes attributes;
        SHOW(cudaPointerGetAttributes(&attributes, fresh + 1));
        SHOW(attributes.type);
        SHOW(cudaFree(fresh));
        SHOW(cudaPointerGetAttributes(&attributes, fresh));
        SHOW(attributes.type);
    }
    void* memory;
    SHOW(cudaMalloc(&freed_at_exit.memory, 256));
    store<<<1, 1>>>(nullptr, 0);
    sleep(2);
    SHOW(cudaMalloc(&memory, 256));
}
