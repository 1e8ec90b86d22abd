/* A whole firmware: it reads observations from the host, and writes the policy's actions back.
 *
 * The host's files are reached by ARM semihosting, which QEMU and debug probes both offer. On a
 * real device, sensors would fill `observation`, and the action would go to a motor.
 */
#include "policy.h"

enum { SYS_OPEN = 0x01, SYS_WRITE = 0x05, SYS_READ = 0x06, SYS_EXIT = 0x18 };
enum { READ_BINARY = 1, WRITE_BINARY = 5, FINISHED = 0x20026, FAILED = 0x20023 };
#define UNUSED_STACK 0xdeadbeefu

extern uint32_t data_start[], data_end[], data_values[], ram_end[]; /* from link.ld */

static int host(int operation, uintptr_t argument) {
    register int r0 __asm__("r0") = operation;
    register uintptr_t r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

static int host_with(int operation, uintptr_t first, uintptr_t second, uintptr_t third) {
    const uintptr_t arguments[] = {first, second, third};
    return host(operation, (uintptr_t)arguments);
}

/* Not inlined, so that its stack is not yet in use while `reset` marks the free memory. */
__attribute__((noinline)) static void play(int actions) {
    const int observations = host_with(SYS_OPEN, (uintptr_t) "observations", READ_BINARY, 12);
    policy_observation_t observation[policy_OBSERVATION_SIZE];
    while (host_with(SYS_READ, observations, (uintptr_t)observation, sizeof observation) == 0) {
        const int32_t action = policy_act(observation);
        host_with(SYS_WRITE, actions, (uintptr_t)&action, sizeof action);
    }
}

/* After the actions it writes how many bytes of stack were ever used. */
void reset(void) {
    const int actions = host_with(SYS_OPEN, (uintptr_t) "actions", WRITE_BINARY, 7);
    volatile uint32_t *word, *stack;
    memcpy(data_start, data_values, (uintptr_t)data_end - (uintptr_t)data_start);
    __asm__ volatile("mov %0, sp" : "=r"(stack));
    for (word = data_end; word < stack; word++) {
        *word = UNUSED_STACK;
    }
    play(actions);
    for (word = data_end; *word == UNUSED_STACK; word++) {
    }
    const int32_t used = (uintptr_t)ram_end - (uintptr_t)word;
    host_with(SYS_WRITE, actions, (uintptr_t)&used, sizeof used);
    host(SYS_EXIT, FINISHED);
}

static void fault(void) {
    host(SYS_EXIT, FAILED);
}

__attribute__((section(".vectors"), used)) static const struct {
    uint32_t *stack;
    void (*handlers[3])(void);
} vectors = {ram_end, {reset, fault, fault}};
