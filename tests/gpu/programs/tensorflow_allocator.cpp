// TensorFlow's own GPU allocator, over plain driver calls so that it needs none of TensorFlow's kernels.
// It leaks until the pool refuses, and prints the allocator's statistics.
#include <unistd.h>

#include <cstdio>
#include <random>
#include <thread>

#include "tensorflow/core/common_runtime/gpu/gpu_bfc_allocator.h"

extern "C" {
int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuMemAlloc_v2(void **memory, size_t size);
int cuMemFree_v2(void *memory);
}

struct DriverMemory : tsl::SubAllocator {
    DriverMemory() : SubAllocator({}, {}) {}
    void *Alloc(size_t, size_t size, size_t *received) override {
        void *memory;
        return cuMemAlloc_v2(&memory, *received = size) ? nullptr : memory;
    }
    void Free(void *memory, size_t) override { cuMemFree_v2(memory); }
    bool SupportsCoalescing() const override { return false; }
    tsl::AllocatorMemoryType GetMemoryType() const override { return tsl::AllocatorMemoryType::kDevice; }
};

int main() {
    void *context;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 1;
    std::unique_ptr<tsl::Allocator> allocator = std::make_unique<tensorflow::GPUBFCAllocator>(
        std::make_unique<DriverMemory>(), 1 << 30, "GPU_0_bfc",
        tensorflow::GPUBFCAllocator::Options{.allow_retry_on_failure = false});
    std::minstd_rand random;
    for (void *kept = context; kept;) {
        void *scratch = allocator->AllocateRaw(256, 1 + random() % (4 << 20));
        kept = allocator->AllocateRaw(256, 9'000'000);  // site: leak
        std::thread([&] { allocator->DeallocateRaw(scratch); }).join();
    }
    auto statistics = *allocator->GetStats();
    printf("FIGURES {\"pid\": %d, \"num_allocs\": %ld, \"peak_bytes_in_use\": %ld}\n", getpid(), statistics.num_allocs,
           statistics.peak_bytes_in_use);
}
