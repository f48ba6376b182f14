// A Thrust loop as people write it: each round allocates a vector, and the sort allocates its scratch space.
#include <thrust/device_vector.h>
#include <thrust/reduce.h>
#include <thrust/sort.h>
#include <thrust/tabulate.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <vector>

constexpr int kPasses = 7;
constexpr unsigned kRounds = 210;

struct Scramble {
    unsigned seed;
    __device__ unsigned operator()(unsigned index) const { return (index + seed) * 2654435761u; }
};

int main() {
    unsigned long long checksum = 0;
    std::vector<double> times;
    for (int pass = 0; pass < kPasses; pass++) {
        auto start = std::chrono::steady_clock::now();
        for (unsigned round = 0; round < kRounds; round++) {
            thrust::device_vector<unsigned> keys((1 + round % 7) * (1 << 20) / sizeof(unsigned));
            thrust::tabulate(keys.begin(), keys.end(), Scramble{round});
            thrust::sort(keys.begin(), keys.end());
            checksum = checksum * 31 + thrust::reduce(keys.begin(), keys.begin() + keys.size() / 2, 0ULL);
        }
        std::chrono::duration<double, std::micro> elapsed = std::chrono::steady_clock::now() - start;
        times.push_back(elapsed.count() / kRounds);
    }
    std::sort(times.begin(), times.end());
    std::printf("{\"time\": %.1f, \"result\": \"%llx\"}\n", times[kPasses / 2], checksum);
}
