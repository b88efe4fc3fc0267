/* Borrows a frozen process's threads to run scripts in a scratch mapping. The freezer gives the threads their
 * registers and signal masks back afterwards. */
#pragma once

#include "engine/process/capture/capture.h"
#include "engine/process/shared/script.h"

/* Has a task map anonymous memory. */
int borrow_to_map(struct capture *capture, struct task *task, uint64_t vdso_address, uint64_t size,
                  int protection, uint64_t *ret_address, struct error *err);

struct loan {
    struct capture *capture;
    struct subject *subject;
    struct script script; /* to be filled, then passed to loan_install */
    uint64_t size;
    bool is_at_end; /* the first thread waits at the end of its steps */
};

/* After a success, loan_end must follow. */
int loan_begin(struct loan *loan, struct error *err);
int loan_install(struct loan *loan, struct error *err);
/* Runs a task from `steps` to the next SYS_return_to_tracer. */
int loan_run(struct loan *loan, struct task *task, uint64_t steps, struct error *err);
int loan_read(const struct loan *loan, uint64_t address, void *bytes, size_t size, struct error *err);
int loan_end(struct loan *loan, struct error *err);
