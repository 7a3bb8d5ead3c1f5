/* Emulates GPU threads as coroutines on one CPU core, one thread block at a time.
 *
 * A thread runs until it reaches a warp shuffle or a block barrier, and resumes once all the
 * participating threads have reached it. The non-static functions, except launch_kernel, implement
 * the LLVM intrinsics llvm.nvvm.*, which __init__.py renames to match. */
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <ucontext.h>

enum { WARP_SIZE = 32, MAX_BLOCK_SIZE = 1024, STACK_BYTES = 1 << 20 };
enum { BLOCK_BARRIER = 0 }; /* the lane mask that denotes all threads of the block */

/* numba's calling convention: pointers for the return value and the exception, then arguments. */
typedef void (*KernelEntry)(void *);

static struct Thread {
    jmp_buf context;
    char *stack;
    int is_running;     /* it has not yet returned from the kernel */
    int is_waiting;     /* it is blocked in a shuffle or a barrier */
    uint32_t lane_mask; /* the lanes of its warp in the shuffle, or BLOCK_BARRIER */
    int source_index;   /* the thread whose sent_value it receives in the shuffle */
    int sent_value, received_value;
} threads[MAX_BLOCK_SIZE];
static jmp_buf scheduler_context;
static KernelEntry kernel_entry;
static void *kernel_arguments;
/* These are also the scheduler's loop variables, because statics keep their values in a longjmp. */
static int thread_index, block_index;
static int block_size;

int read_ptx_sreg_tid_x(void) { return thread_index; }
int read_ptx_sreg_ctaid_x(void) { return block_index; }
int read_ptx_sreg_ntid_x(void) { return block_size; }

static void yield_to_scheduler(void) {
    if (!_setjmp(threads[thread_index].context)) _longjmp(scheduler_context, 1);
}

static int is_participant(uint32_t lane_mask, int offset) {
    return lane_mask == BLOCK_BARRIER || (lane_mask >> offset & 1);
}

/* Blocks the current thread until all threads of lane_mask have called this with the same mask. The
 * last to arrive delivers the shuffled values and unblocks them all. */
static void synchronize_threads(uint32_t lane_mask) {
    int is_barrier = lane_mask == BLOCK_BARRIER;
    struct Thread *group = &threads[is_barrier ? 0 : thread_index & -WARP_SIZE];
    int group_size = is_barrier ? block_size : WARP_SIZE;
    int have_all_arrived = 1;

    threads[thread_index].lane_mask = lane_mask;
    threads[thread_index].is_waiting = 1;
    for (int offset = group_size - 1; offset >= 0 && have_all_arrived; offset--)
        if (is_participant(lane_mask, offset))
            have_all_arrived = group[offset].is_waiting && group[offset].lane_mask == lane_mask;
    for (int offset = 0; offset < group_size && have_all_arrived; offset++)
        if (is_participant(lane_mask, offset)) {
            group[offset].is_waiting = 0;
            group[offset].received_value = threads[group[offset].source_index].sent_value;
        }
    yield_to_scheduler();
}

/* The butterfly shuffle: returns the value of the thread with index thread_index ^ xor_mask. Aborts
 * unless both threads are in lane_mask, since the result on a GPU would be undefined. */
int shfl_sync_bfly_i32(uint32_t lane_mask, int value, int xor_mask, int clamp) {
    int source_index = thread_index ^ xor_mask;
    if (!(lane_mask >> thread_index % WARP_SIZE & 1)) abort();
    if (!(lane_mask >> source_index % WARP_SIZE & 1)) abort();
    threads[thread_index].sent_value = value;
    threads[thread_index].source_index = source_index;
    synchronize_threads(lane_mask);
    return threads[thread_index].received_value;
}

void barrier_cta_sync_aligned_all(int barrier_id) { synchronize_threads(BLOCK_BARRIER); }

/* The body of each coroutine, which runs the kernel once for each block. */
static void run_thread(void) {
    for (;;) {
        yield_to_scheduler();
        kernel_entry(kernel_arguments);
        threads[thread_index].is_running = 0;
    }
}

/* Runs the kernel in block_count blocks. Returns 1 if a block deadlocks, and otherwise 0. */
int launch_kernel(KernelEntry entry, void *arguments, int block_count, int threads_per_block) {
    kernel_entry = entry;
    kernel_arguments = arguments;
    block_size = threads_per_block;
    /* ucontext starts each coroutine on a separate stack. Later switches use _longjmp, which needs
     * no system call. */
    for (thread_index = 0; thread_index < block_size; thread_index++) {
        ucontext_t initial_context;
        if (!threads[thread_index].stack) threads[thread_index].stack = malloc(STACK_BYTES);
        getcontext(&initial_context);
        initial_context.uc_stack =
            (stack_t){.ss_sp = threads[thread_index].stack, .ss_size = STACK_BYTES};
        makecontext(&initial_context, run_thread, 0);
        if (!_setjmp(scheduler_context)) setcontext(&initial_context);
    }
    for (block_index = 0; block_index < block_count; block_index++) {
        for (thread_index = 0; thread_index < block_size; thread_index++) {
            threads[thread_index].is_running = 1;
            threads[thread_index].is_waiting = 0;
        }
        /* Resume the runnable threads in round-robin order until there are none. */
        for (volatile int has_progressed = 1; has_progressed;) {
            has_progressed = 0;
            for (thread_index = 0; thread_index < block_size; thread_index++)
                if (threads[thread_index].is_running && !threads[thread_index].is_waiting) {
                    has_progressed = 1;
                    if (!_setjmp(scheduler_context)) _longjmp(threads[thread_index].context, 1);
                }
        }
        for (thread_index = 0; thread_index < block_size; thread_index++)
            if (threads[thread_index].is_running) return 1;
    }
    return 0;
}
