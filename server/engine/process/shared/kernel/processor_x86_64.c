#include "engine/process/shared/kernel/processor.h"

#include <cpuid.h>
#include <sys/syscall.h>

/* rsp: the next step. r12: where to report a failure. */
__asm__(".pushsection .rodata\n"
        "interpreter_start:\n"
        "0:  pop %rax; pop %rdi; pop %rsi; pop %rdx; pop %r10; pop %r8; pop %r9; pop %rbx\n"
        "    syscall\n"
        "interpreter_call_end:\n"
        "    cmp $2, %rbx; ja 2f\n"
        "    cmp $-4095, %rax; jae 1f\n"
        "    cmp $2, %rbx; jne 0b\n"
        "    sub $64, %rsp; jmp 0b\n" /* STEP_REPEAT_UNTIL_IT_FAILS */
        "2:  mov %rax, (%rbx); jmp 0b\n"
        "1:  test %rbx, %rbx; jnz 0b\n"
        "    push %rax; push %rsp\n" /* a step_report, over the end of the failed step */
        "    mov $1, %eax; mov %r12, %rdi; mov %rsp, %rsi; mov $16, %edx; syscall\n" /* write */
        "    mov $231, %eax; mov $127, %edi; syscall\n"                              /* exit_group */
        "interpreter_end:\n"
        ".popsection");

extern const char interpreter_start[] __attribute__((visibility("hidden")));
extern const char interpreter_call_end[] __attribute__((visibility("hidden")));
extern const char interpreter_end[] __attribute__((visibility("hidden")));

const void *processor_script_interpreter(size_t *ret_size)
{
    *ret_size = (uintptr_t)interpreter_end - (uintptr_t)interpreter_start;
    return interpreter_start;
}

size_t processor_script_call_end(void)
{
    return (uintptr_t)interpreter_call_end - (uintptr_t)interpreter_start;
}

_Noreturn void processor_run_script(uint64_t interpreter, uint64_t steps, int report_fd)
{
    __asm__ volatile("mov %0, %%r12; mov %1, %%rsp; jmp *%2"
                     :
                     : "d"((uint64_t)report_fd), "c"(steps), "a"(interpreter)
                     : "r12", "memory");
    __builtin_unreachable();
}

long processor_clone(const struct clone_args *arguments, size_t size, int (*run)(void *), void *context)
{
    long result = SYS_clone3;
    __asm__ volatile("syscall; test %%rax, %%rax; jnz 1f\n"
                     "mov %%rbx, %%rdi; call *%%rdx\n"
                     "mov %%eax, %%edi; mov $60, %%eax; syscall\n" /* exit */
                     "1:"
                     : "+a"(result)
                     : "D"(arguments), "S"(size), "d"(run), "b"(context)
                     : "rcx", "r11", "memory");
    return result;
}

uint64_t processor_features(void)
{
    enum {
        EAX,
        EBX,
        ECX,
        EDX
    };
    /* The position in this list is stored in snapshots: append only. */
    static const struct {
        unsigned leaf, reg, bit;
    } features[] = {
        {1, ECX, bit_SSE3},       {1, ECX, bit_PCLMUL},       {1, ECX, bit_SSSE3},
        {1, ECX, bit_FMA},        {1, ECX, bit_CMPXCHG16B},   {1, ECX, bit_SSE4_1},
        {1, ECX, bit_SSE4_2},     {1, ECX, bit_MOVBE},        {1, ECX, bit_POPCNT},
        {1, ECX, bit_AES},        {1, ECX, bit_OSXSAVE},      {1, ECX, bit_AVX},
        {1, ECX, bit_F16C},       {1, ECX, bit_RDRND},        {7, EBX, bit_FSGSBASE},
        {7, EBX, bit_BMI},        {7, EBX, bit_AVX2},         {7, EBX, bit_BMI2},
        {7, EBX, bit_RTM},        {7, EBX, bit_AVX512F},      {7, EBX, bit_AVX512DQ},
        {7, EBX, bit_RDSEED},     {7, EBX, bit_ADX},          {7, EBX, bit_AVX512IFMA},
        {7, EBX, bit_CLFLUSHOPT}, {7, EBX, bit_CLWB},         {7, EBX, bit_AVX512CD},
        {7, EBX, bit_SHA},        {7, EBX, bit_AVX512BW},     {7, EBX, bit_AVX512VL},
        {7, ECX, bit_AVX512VBMI}, {7, ECX, bit_OSPKE},        {7, ECX, bit_AVX512VBMI2},
        {7, ECX, bit_GFNI},       {7, ECX, bit_VAES},         {7, ECX, bit_VPCLMULQDQ},
        {7, ECX, bit_AVX512VNNI}, {7, ECX, bit_AVX512BITALG}, {7, ECX, bit_AVX512VPOPCNTDQ},
        {7, ECX, bit_RDPID},      {7, EDX, bit_AVX512FP16},   {7, EDX, 1U << 24 /* AMX */},
    };
    unsigned basic[4] = {0}, extended[4] = {0};
    __get_cpuid(1, &basic[EAX], &basic[EBX], &basic[ECX], &basic[EDX]);
    __get_cpuid_count(7, 0, &extended[EAX], &extended[EBX], &extended[ECX], &extended[EDX]);

    uint64_t present = 0;
    for (size_t i = 0; i < sizeof features / sizeof features[0]; i++)
        if ((features[i].leaf == 1 ? basic : extended)[features[i].reg] & features[i].bit)
            present |= (uint64_t)1 << i;
    return present;
}
