// Runs a kernel's threads one after another, with subnormals flushed, and reports what goes wrong.
//
// A simdgroup needs no fibers: a lane that reaches an exchange whose other values are not known yet
// hands in its own and is abandoned. Once all have, each starts again, and gets further.

#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>

struct uint3 {
  unsigned x, y, z;
};

enum Outcome { FINE, BAD_ACCESS, LANES_MISSING };
constexpr int LANES = 32, MOST_EXCHANGES = 64;

static uint32_t exchanged[MOST_EXCHANGES][LANES];
static int known, reached;
static unsigned current_lane;
static jmp_buf abandon;
static sigjmp_buf crash;

#ifdef __x86_64__
constexpr uint64_t FLUSH = 0x8040;
static uint64_t float_mode() { return __builtin_ia32_stmxcsr(); }
static void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#else
constexpr uint64_t FLUSH = 1 << 24;
static uint64_t float_mode() { return __builtin_aarch64_get_fpcr(); }
static void set_float_mode(uint64_t mode) { __builtin_aarch64_set_fpcr(mode); }
#endif

extern "C" {

uint3 threadIdx, blockIdx, blockDim, gridDim;

unsigned lane() { return current_lane; }

const uint32_t* exchange(uint32_t value) {
  if (reached < known) return exchanged[reached++];
  exchanged[known][current_lane] = value;
  _longjmp(abandon, 1);
}

// The compiler's own conversions, which the CPU kernels do not use.
uint16_t half_from_float(float x) { return __builtin_bit_cast(uint16_t, _Float16(x)); }
float float_from_half(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }

using Thread = void (*)(void** buffers, uint3 position, uint3 grid);

static bool finishes(Thread thread, void** buffers, uint3 position, uint3 grid) {
  reached = 0;
  if (_setjmp(abandon)) return false;
  thread(buffers, position, grid);
  return true;
}

static Outcome run_grid(Thread thread, void** buffers, uint3 grid, unsigned group) {
  blockDim = {group, 1, 1}, gridDim = {(grid.x + group - 1) / group, grid.y, 1};
  for (unsigned y = 0; y < grid.y; y++) {
    for (unsigned first = 0; first < grid.x; first += LANES) {
      for (known = 0;; known++) {
        int waiting = 0;
        for (unsigned x = first; x < first + LANES && x < grid.x; x++) {
          current_lane = x - first, threadIdx = {x % group, 0, 0}, blockIdx = {x / group, y, 0};
          waiting += !finishes(thread, buffers, {x, y, 0}, grid);
        }
        if (!waiting) break;
        if (waiting < LANES || known + 1 == MOST_EXCHANGES) return LANES_MISSING;
      }
    }
  }
  return FINE;
}

int simulate(Thread thread, void** buffers, unsigned width, unsigned height, unsigned group) {
  struct sigaction ours = {}, theirs[3];
  const int signals[] = {SIGSEGV, SIGILL, SIGTRAP};  // the sanitizer traps a misaligned access
  ours.sa_handler = [](int) { siglongjmp(crash, 1); };
  for (int i = 0; i < 3; i++) sigaction(signals[i], &ours, &theirs[i]);
  const uint64_t mode = float_mode();
  volatile Outcome outcome = BAD_ACCESS;
  if (!sigsetjmp(crash, 1)) {
    set_float_mode(mode | FLUSH);
    outcome = run_grid(thread, buffers, {width, height, 1}, group);
  }
  set_float_mode(mode);
  for (int i = 0; i < 3; i++) sigaction(signals[i], &theirs[i], nullptr);
  return outcome;
}
}
