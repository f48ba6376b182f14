// A Thrust loop as people write it: each round allocates a vector, and the sort allocates its scratch space.
// With an argument it takes all that from one buffer instead, which is the most that any allocator could save.
#include <thrust/device_vector.h>
#include <thrust/execution_policy.h>
#include <thrust/reduce.h>
#include <thrust/sort.h>
#include <thrust/tabulate.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <utility>
#include <vector>

constexpr int kPasses = 7;
constexpr unsigned kRounds = 210;

struct Scramble {
    unsigned seed;
    __device__ unsigned operator()(unsigned index) const { return (index + seed) * 2654435761u; }
};

// Hands out pieces of a buffer, and takes nothing back.
struct Scratch {
    using value_type = char;
    char* next;
    char* allocate(std::ptrdiff_t size) { return std::exchange(next, next + (size + 511) / 512 * 512); }
    void deallocate(char*, size_t) {}
};

template <class Policy, class Keys>
static unsigned long long work(Policy policy, Keys keys, size_t count, unsigned round) {
    thrust::tabulate(policy, keys, keys + count, Scramble{round});
    thrust::sort(policy, keys, keys + count);
    return thrust::reduce(policy, keys, keys + count / 2, 0ULL);
}

static unsigned long long allocating(size_t count, unsigned round) {
    thrust::device_vector<unsigned> keys(count);
    return work(thrust::device, keys.data(), count, round);
}

static unsigned long long in_buffer(char* buffer, size_t count, unsigned round) {
    Scratch scratch{buffer};
    thrust::device_ptr<unsigned> keys(reinterpret_cast<unsigned*>(scratch.allocate(count * sizeof(unsigned))));
    thrust::fill_n(keys, count, 0u);  // as the vector does
    return work(thrust::cuda::par(scratch), keys, count, round);
}

int main(int argc, char**) {
    thrust::device_vector<char> buffer(argc > 1 ? 64 << 20 : 0);
    unsigned long long checksum = 0;
    std::vector<double> times;
    for (int pass = 0; pass < kPasses; pass++) {
        auto start = std::chrono::steady_clock::now();
        for (unsigned round = 0; round < kRounds; round++) {
            size_t count = (1 + round % 7) * (1 << 20) / sizeof(unsigned);
            checksum = checksum * 31 + (argc > 1 ? in_buffer(buffer.data().get(), count, round) : allocating(count, round));
        }
        std::chrono::duration<double, std::micro> elapsed = std::chrono::steady_clock::now() - start;
        times.push_back(elapsed.count() / kRounds);
    }
    std::sort(times.begin(), times.end());
    std::printf("{\"time\": %.1f, \"result\": \"%llx\"}\n", times[kPasses / 2], checksum);
}
