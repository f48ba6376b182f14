// Times allocate-and-free pairs on a log-uniform mix of 256 B to 32 MiB with 1,000 blocks live.
// Usage: pool_mix malloc|async|rmm|sync PAIRS. `rmm` needs -DWITH_RMM, and `sync` only waits for the idle device.
#include <cuda_runtime.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <string>
#include <vector>

#ifdef WITH_RMM
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>
#endif

constexpr size_t kLive = 1000;
constexpr size_t kPasses = 5;
constexpr size_t kSampleEvery = 50;

struct Step {
    size_t slot, size;
};

struct Block {
    void* pointer;
    size_t size;
};

static void check(cudaError_t error) {
    if (error == cudaSuccess) return;
    std::fprintf(stderr, "pool_mix: %s\n", cudaGetErrorString(error));
    std::exit(1);
}

// The card's own figure: the pool counts its idle memory as free in cudaMemGetInfo, and NVML knows nothing of that.
extern "C" {
struct NvmlMemory {
    unsigned long long total, free, used;
};
int nvmlInit_v2();
int nvmlDeviceGetHandleByPciBusId_v2(const char*, void**);
int nvmlDeviceGetMemoryInfo(void*, NvmlMemory*);
}

static size_t card_used() {
    static void* device = nullptr;
    char bus[32];
    NvmlMemory memory;
    if (!device) check(cudaDeviceGetPCIBusId(bus, sizeof bus, 0));
    bool found = device || (nvmlInit_v2() == 0 && nvmlDeviceGetHandleByPciBusId_v2(bus, &device) == 0);
    if (!found || nvmlDeviceGetMemoryInfo(device, &memory) != 0) check(cudaErrorUnknown);
    return memory.used;
}

template <class Allocate, class Free>
static void measure(size_t pairs, Allocate allocate, Free release) {
    std::mt19937_64 random(1);
    std::uniform_real_distribution<double> exponent(8, 25);
    auto size = [&] { return size_t(std::exp2(exponent(random))); };
    std::vector<Block> blocks(kLive);
    size_t before = card_used(), peak = 0;
    for (auto& block : blocks) block.size = size(), block.pointer = allocate(block.size);
    auto replace = [&](Step step) {
        release(blocks[step.slot]);
        blocks[step.slot] = {allocate(step.size), step.size};
    };

    // Each pass has fresh sizes. The first warms up, and is the one in which memory is sampled throughout.
    std::vector<double> times;
    std::vector<Step> steps(pairs);
    for (size_t pass = 0; pass <= kPasses; pass++) {
        for (auto& step : steps) step.slot = random() % kLive, step.size = size();
        auto start = std::chrono::steady_clock::now();
        for (size_t i = 0; i < pairs; i++) {
            replace(steps[i]);
            if (pass == 0 && i % kSampleEvery == 0) peak = std::max(peak, card_used() - before);
        }
        std::chrono::duration<double, std::micro> elapsed = std::chrono::steady_clock::now() - start;
        if (pass > 0) times.push_back(elapsed.count() / pairs);
    }
    std::sort(times.begin(), times.end());

    // Every block gets its own byte; an overlap would show at an end of one of them.
    unsigned long long checksum = 0;
    for (size_t i = 0; i < kLive; i++) check(cudaMemset(blocks[i].pointer, int(i), blocks[i].size));
    for (auto block : blocks) {
        for (size_t offset : {size_t(0), block.size - 1}) {
            unsigned char byte;
            check(cudaMemcpy(&byte, static_cast<char*>(block.pointer) + offset, 1, cudaMemcpyDeviceToHost));
            checksum = checksum * 31 + byte;
        }
    }
    for (auto block : blocks) release(block);
    std::printf("{\"time\": %.4f, \"peak_bytes\": %zu, \"result\": \"%llx\"}\n", times[kPasses / 2], peak, checksum);
}

int main(int argc, char** argv) {
    std::string allocator = argc == 3 ? argv[1] : "";
    size_t pairs = argc == 3 ? std::strtoull(argv[2], nullptr, 10) : 0;
    check(cudaFree(nullptr));
    void* pointer;
    if (allocator == "malloc") {
        measure(
            pairs, [&](size_t size) { return check(cudaMalloc(&pointer, size)), pointer; },
            [](Block block) { check(cudaFree(block.pointer)); });
    } else if (allocator == "async") {
        // At its best: it never gives memory back.
        cudaMemPool_t pool;
        unsigned long long threshold = ~0ULL;
        check(cudaDeviceGetDefaultMemPool(&pool, 0));
        check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &threshold));
        measure(
            pairs, [&](size_t size) { return check(cudaMallocAsync(&pointer, size, 0)), pointer; },
            [](Block block) { check(cudaFreeAsync(block.pointer, 0)); });
    } else if (allocator == "sync") {
        std::vector<double> times;
        for (size_t pass = 0; pass < kPasses; pass++) {
            auto start = std::chrono::steady_clock::now();
            for (size_t i = 0; i < pairs; i++) check(cudaDeviceSynchronize());
            times.push_back(std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count());
        }
        std::sort(times.begin(), times.end());
        std::printf("{\"time\": %.4f}\n", times[kPasses / 2] / pairs);
#ifdef WITH_RMM
    } else if (allocator == "rmm") {
        rmm::mr::pool_memory_resource pool(rmm::mr::cuda_memory_resource{}, 0);
        cuda::stream_ref stream{cudaStream_t{}};
        measure(
            pairs, [&](size_t size) { return pool.allocate(stream, size, 256); },
            [&](Block block) { pool.deallocate(stream, block.pointer, block.size, 256); });
#endif
    } else {
        std::fprintf(stderr, "usage: pool_mix malloc|async|rmm|sync PAIRS\n");
        return 2;
    }
}
