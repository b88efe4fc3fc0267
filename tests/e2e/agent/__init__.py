"""PID 1 of a sandbox, and the server's side of it."""
