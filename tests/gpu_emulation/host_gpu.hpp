// Just enough of CUDA to run the C++ that cupyx.jit generates on one CPU thread.
//
// Each GPU thread is a coroutine that runs until it must wait for others. One warp, drawn at
// random, runs as far ahead as the barriers let it, so a missing barrier changes the answer.
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <random>
#include <tuple>
#include <vector>

#define __device__
#define __global__
#define __shared__ static
#define STD std
#define CUDART_INF_F INFINITY
#define CUDART_INF double(INFINITY)
#define CUDART_NAN_F NAN
#define CUDART_NAN double(NAN)
using std::isnan;
using std::max;
using std::min;

enum Fault { NONE, DEADLOCK, OUT_OF_BOUNDS };
static Fault fault;
static struct { unsigned x; } threadIdx, blockIdx, blockDim;

template <typename T, int Dimensions, bool Contiguous, bool Index32>
struct CArray {
  T* items;
  long long length;
  T& operator[](long long index) {
    if (index >= 0 && index < length) return items[index];
    fault = OUT_OF_BOUNDS;
    return items[0];
  }
};

// Counts the arrivals so far. A thread may pass once its whole group has arrived as often as it has.
struct Gate { unsigned long arrivals = 0; };

struct Thread {
  ucontext_t context;
  std::vector<char> stack = std::vector<char>(1 << 15);
  Gate* gate = nullptr;
  unsigned long opens_at = 0, shuffles = 0;
  double offered[2];
  bool finished = false;
  bool can_run() const { return !finished && (!gate || gate->arrivals >= opens_at); }
};

static std::vector<Thread> threads;
static std::vector<Gate> warp_gates;
static Gate block_gate;
static ucontext_t scheduler;
static std::function<void()> kernel_call;

static void wait_at(Gate& gate, unsigned group_size) {
  Thread& self = threads[threadIdx.x];
  self.gate = &gate;
  self.opens_at = (gate.arrivals++ / group_size + 1) * group_size;
  swapcontext(&self.context, &scheduler);
}

static void __syncthreads() { wait_at(block_gate, blockDim.x); }

template <typename T>
T __shfl_xor_sync(unsigned, T value, int distance, int) {
  const unsigned me = threadIdx.x, side = threads[me].shuffles++ % 2;
  threads[me].offered[side] = value;
  wait_at(warp_gates[me / 32], 32);
  return threads[me ^ distance].offered[side];
}

static int _floor_divide(int dividend, int divisor) { return std::floor(double(dividend) / divisor); }

static int atomicMax(int* place, int value) {
  const int before = *place;
  *place = max(before, value);
  return before;
}

static void thread_main() {
  kernel_call();
  threads[threadIdx.x].finished = true;
}

static bool run_warp(unsigned warp, std::mt19937& random) {
  bool ran = false;
  for (bool moving = true; moving;) {
    moving = false;
    for (unsigned lane = 0, first = random(); lane < 32; lane++) {
      threadIdx.x = 32 * warp + (first + lane) % 32;
      if (!threads[threadIdx.x].can_run()) continue;
      swapcontext(&scheduler, &threads[threadIdx.x].context);
      ran = moving = true;
    }
  }
  return ran;
}

static int launch(unsigned n_blocks, unsigned n_threads, std::function<void()> call) {
  std::mt19937 random(0);
  fault = NONE, kernel_call = call, blockDim.x = n_threads;
  for (blockIdx.x = 0; blockIdx.x < n_blocks; blockIdx.x++) {
    threads = std::vector<Thread>(n_threads);
    warp_gates.assign(n_threads / 32, Gate());
    block_gate = Gate();
    for (Thread& thread : threads) {
      getcontext(&thread.context);
      thread.context.uc_stack = {thread.stack.data(), 0, thread.stack.size()};
      thread.context.uc_link = &scheduler;
      makecontext(&thread.context, thread_main, 0);
    }
    while (std::any_of(threads.begin(), threads.end(), [](Thread& t) { return t.can_run(); }))
      run_warp(random() % warp_gates.size(), random);
    if (!std::all_of(threads.begin(), threads.end(), [](Thread& t) { return t.finished; })) return DEADLOCK;
  }
  return fault;
}
