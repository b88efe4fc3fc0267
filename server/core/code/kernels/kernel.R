# The R kernel. coppice_driver.py describes the messages.
#
# Cells run in the global environment. This code looks in base first, so their names cannot shadow its own.
local(envir = new.env(parent = .BaseNamespaceEnv), {
  pipes <- utils::tail(commandArgs(), 2)
  plots <- file.path(tempdir(), "coppice-plots")
  devices_opened <- 0
  is_seeded <- FALSE

  # The pipes are opened for each message, since a cell may call closeAllConnections().
  receive <- function() {
    pipe <- file(pipes[1], "rb", raw = TRUE)
    on.exit(close(pipe))
    number <- function() readBin(pipe, "integer", endian = "big")
    count <- number()
    if (!length(count)) quit("no")
    vapply(seq_len(count), function(i) rawToChar(readBin(pipe, "raw", number())), "")
  }

  report <- function(fields) {
    pipe <- file(pipes[2], "wb", raw = TRUE)
    on.exit(close(pipe))
    writeBin(length(fields), pipe, endian = "big")
    for (field in fields) {
      bytes <- if (is.raw(field)) field else charToRaw(enc2utf8(field))
      writeBin(length(bytes), pipe, endian = "big")
      writeBin(bytes, pipe)
    }
  }

  change_env <- function(change) {
    name <- sub("=.*", "", change)
    if (name == change) return(Sys.unsetenv(name))
    do.call(Sys.setenv, structure(list(sub("^[^=]*=", "", change)), names = name))
  }

  # A package that seeds for its own ends usually puts the old state back, so only the cells' calls count.
  set_seed <- set.seed
  unlockBinding("set.seed", baseenv())
  assign("set.seed", envir = baseenv(), function(seed, ...) {
    set_seed(seed, ...)
    if (identical(topenv(parent.frame()), globalenv())) is_seeded <<- !is.null(seed)
    invisible()
  })
  lockBinding("set.seed", baseenv())

  open_device <- function(...) {
    dir.create(plots, showWarnings = FALSE, recursive = TRUE)
    devices_opened <<- devices_opened + 1
    pages <- file.path(plots, sprintf("%09d-%%09d.png", devices_opened))
    grDevices::png(pages, width = 840, height = 840, res = 120)
  }

  # Devices that the cell opened on files of its own stay open.
  report_plots <- function() {
    for (device in grDevices::dev.list()) {
      path <- attr(.Devices[[device]], "filepath")
      if (length(path) && startsWith(path, plots)) try(grDevices::dev.off(device))
    }
    for (page in list.files(plots, full.names = TRUE)) {
      report(list("png", readBin(page, "raw", file.size(page))))
      unlink(page)
    }
  }

  printed <- function(value) {
    text <- rawConnection(raw(), "w")
    on.exit(close(text))
    utils::capture.output(print(value), file = text)
    bytes <- rawConnectionValue(text)
    if (length(bytes)) sub("\n$", "", rawToChar(bytes), useBytes = TRUE)
  }

  top_level <- quote(eval(statement, globalenv()))

  # As at R's prompt, every visible value is printed. The last is returned instead.
  evaluate <- function(code) {
    statements <- parse(text = code, srcfile = srcfilecopy("<cell>", code), keep.source = TRUE)
    for (i in seq_along(statements)) {
      statement <- statements[[i]]
      outcome <- withVisible(eval(statement, globalenv()))
      if (outcome$visible && i == length(statements)) return(printed(outcome$value))
      if (outcome$visible) print(outcome$value)
    }
  }

  describe <- function(error, calls) {
    ours <- which(vapply(calls, identical, NA, top_level))
    calls <- if (length(ours)) calls[-seq_len(max(ours))]
    lines <- vapply(calls, function(call) deparse(call, nlines = 1), "")
    lines <- lines[cumsum(startsWith(lines, ".handleSimpleError(")) == 0]
    value <- paste(conditionMessage(error), collapse = "\n")
    frames <- rev(sprintf("%d: %s", seq_along(lines), lines))
    c(class(error)[1], value, paste(c(paste("Error:", value), frames), collapse = "\n"))
  }

  without_our_call <- function(condition) {
    if (!identical(conditionCall(condition), top_level)) return()
    condition$call <- NULL
    warning(condition)
    tryInvokeRestart("muffleWarning")
  }

  run <- function(code) {
    calls <- list()
    note_calls <- function(error) calls <<- utils::head(sys.calls(), -1)
    tryCatch(
      withCallingHandlers(allowInterrupts(evaluate(code)), error = note_calls, warning = without_our_call),
      error = function(error) describe(error, calls),
      interrupt = function(condition) NULL
    )
  }

  # With a handler for errors, a stop() that nothing catches leads to the restart "abort" and R lives on.
  options(device = open_device, warn = 1, error = expression(NULL), showErrorCalls = FALSE)
  aborted <- function() c("abort", "the cell was aborted", geterrmessage())

  suspendInterrupts(repeat {
    request <- receive()
    # An interrupt that came too late for the last cell is still pending.
    tryCatch(allowInterrupts(Sys.sleep(0)), interrupt = identity)
    if (nzchar(request[3]) && !is_seeded) set_seed(as.numeric(request[3]) %% .Machine$integer.max)
    for (change in request[-(1:3)]) change_env(change)
    report("start")
    outcome <- withRestarts(run(request[2]), abort = aborted)
    report_plots()
    flush(stdout())
    report(c("end", outcome))
  })
})
