// One warp scheduler, a quarter of a multiprocessor, running a trace of SASS instructions.
// It honours stall counts, scoreboards, the pipes' rates, barriers, cp.async and wgmma groups,
// and its share of the bandwidth of L2 and DRAM. All times are in cycles.
#include <math.h>
#include <string.h>

// These three match instructions.py.
enum { PLAIN, LOAD, STORE, COPY, COMMIT, WAIT_COPY, BARRIER, WGMMA, WAIT_WGMMA };
enum { FMA, ALU, MUFU, TENSOR, SHARED, L2, DRAM, NONE };
typedef struct {
    double stall, writes, reads, waits, kind, pipe, cost, latency, l2, dram, count, shared;
} Instruction;

enum { ISSUE = NONE, SCOREBOARDS = 6, GROUPS = 64 };
enum { WRITE_QUEUE = 2000, BARRIER_LATENCY = 25, PROGRAM_START = 300, OPERAND_READ = 8 };

typedef struct {
    int pc, at_barrier, copy_groups, product_groups;
    double ready, board[8], last_copy, copies[GROUPS], products[GROUPS];
} Warp;

static inline double later(double a, double b) { return a > b ? a : b; }

// When all but the newest `pending` of `count` groups are done.
static double group_done(const double *groups, int count, int pending) {
    return count > pending ? groups[(count - 1 - pending) % GROUPS] : 0;
}

// When `warp` can issue `op`. `free` has the time at which each pipe has worked off its queue.
static double earliest(const Warp *warp, const Instruction *op, const double *free) {
    double at = later(warp->ready, free[ISSUE]);
    int kind = op->kind, pipe = op->pipe;
    for (int board = 0, mask = op->waits; mask; board++, mask >>= 1)
        if (mask & 1) at = later(at, warp->board[board]);
    if (kind == WAIT_COPY) at = later(at, group_done(warp->copies, warp->copy_groups, op->count));
    if (kind == WAIT_WGMMA)
        at = later(at, group_done(warp->products, warp->product_groups, op->count));
    if (kind == STORE) at = later(at, later(free[L2], free[DRAM]) - WRITE_QUEUE);
    if (kind != WGMMA && pipe != NONE) {
        int queue = pipe == SHARED ? 64 : pipe == MUFU ? 16 : 0;
        at = later(at, free[pipe] - queue);
    }
    return at;
}

static double occupy(int pipe, double now, double cost, double *free, double *busy) {
    busy[pipe] += cost;
    return free[pipe] = later(free[pipe], now) + cost;
}

static void issue(Warp *warp, const Instruction *op, double now, double *free, double *busy) {
    int kind = op->kind, writes = op->writes, reads = op->reads;
    double taken = op->pipe == NONE ? now : occupy(op->pipe, now, op->cost, free, busy);
    double done = taken;
    if (op->shared) occupy(SHARED, now, op->shared, free, busy);
    if (op->l2) done = later(done, occupy(L2, now, op->l2, free, busy));
    if (op->dram) done = later(done, occupy(DRAM, now, op->dram, free, busy));
    done += op->latency;
    occupy(ISSUE, now, 1, free, busy);
    warp->ready = now + later(1, op->stall);
    warp->at_barrier = kind == BARRIER;
    if (kind == COPY) {
        warp->last_copy = later(warp->last_copy, done);
    } else if (kind == COMMIT) {
        warp->copies[warp->copy_groups++ % GROUPS] = warp->last_copy;
    } else if (kind == WGMMA) {
        if (op->count) warp->products[warp->product_groups++ % GROUPS] = done;
    } else if (writes < SCOREBOARDS) {
        warp->board[writes] = later(warp->board[writes], done);
    }
    if (reads < SCOREBOARDS) warp->board[reads] = later(warp->board[reads], taken + OPERAND_READ);
}

// The cycles for `programs` programs, `resident` at a time, each with `warps` on this scheduler.
// `busy` gets each pipe's cycles, and last the number of instructions.
double simulate(const Instruction *code, const int *trace, int length, int programs, int resident,
                int warps, double *busy) {
    Warp all[64] = {0};
    double free[8] = {0}, now = 0;
    int started = resident < programs ? resident : programs, count = started * warps;
    for (;;) {
        Warp *next = 0;
        double soonest = INFINITY;
        for (Warp *warp = all; warp < all + count; warp++) {
            if (warp->pc >= length || warp->at_barrier) continue;
            double at = earliest(warp, code + trace[warp->pc], free);
            if (at < soonest || (at == soonest && warp->ready < next->ready))
                soonest = at, next = warp;
        }
        if (!next) return later(now, later(free[L2], free[DRAM]));
        now = soonest;
        issue(next, code + trace[next->pc++], now, free, busy);

        Warp *program = all + (next - all) / warps * warps;
        int arrived = 0, finished = 0;
        for (int i = 0; i < warps; i++)
            arrived += program[i].at_barrier, finished += program[i].pc >= length;
        for (int i = 0; i < warps && arrived == warps; i++)
            program[i].at_barrier = 0, program[i].ready = now + BARRIER_LATENCY;
        if (finished == warps && started++ < programs) {
            memset(program, 0, warps * sizeof *program);
            for (int i = 0; i < warps; i++) program[i].ready = now + PROGRAM_START;
        }
    }
}
