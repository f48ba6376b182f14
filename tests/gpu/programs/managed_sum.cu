// Fills managed memory on the host and sums it in a kernel, in rounds. With `by_hand` it prefetches.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <unistd.h>
#include <vector>

#define CHECK(call) \
    if (cudaError_t error = (call)) exit(fprintf(stderr, "line %d: %s\n", __LINE__, cudaGetErrorString(error)) > 0)

struct Span {
    const unsigned *data;
    size_t count;
};

__global__ void sum(unsigned long long *total, Span span) {
    unsigned long long own = 0;
    size_t stride = gridDim.x * blockDim.x;
    for (size_t index = blockIdx.x * blockDim.x + threadIdx.x; index < span.count; index += stride) own += span.data[index];
    atomicAdd(total, own);
}

static double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

static double median(std::vector<double> values) {
    std::sort(values.begin(), values.end());
    return values[values.size() / 2];
}

int main(int count, char **arguments) {
    bool by_hand = count > 1 && !strcmp(arguments[1], "by_hand");
    size_t bytes = size_t(256) << 20, words = bytes / sizeof(unsigned);
    unsigned *data;
    unsigned long long *total, result;
    CHECK(cudaMalloc(&total, sizeof result));
    CHECK(cudaMemset(total, 0, sizeof result));
    CHECK(cudaMallocManaged(&data, bytes));
    sum<<<1, 1>>>(total, {nullptr, 0});
    CHECK(cudaDeviceSynchronize());
    std::vector<double> after_fill, resident;
    for (unsigned round = 0; round < 7; round++) {
        for (size_t index = 0; index < words; index++) data[index] = index + round;
        for (auto *times : {&after_fill, &resident}) {
            double start = now();
            if (by_hand && times == &after_fill)
                CHECK(cudaMemPrefetchAsync(data, bytes, {cudaMemLocationTypeDevice, 0}, 0));
            sum<<<256, 256>>>(total, {data, words});
            CHECK(cudaDeviceSynchronize());
            times->push_back(now() - start);
        }
    }
    CHECK(cudaMemcpy(&result, total, sizeof result, cudaMemcpyDeviceToHost));
    CHECK(cudaFree(data));
    printf("FIGURES {\"pid\": %d, \"result\": %llu, \"first\": %f, \"after_fill\": %f, \"resident\": %f}\n", getpid(), result,
           after_fill[0], median(after_fill), median(resident));
}
