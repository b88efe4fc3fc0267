"""`make bench`. To add a benchmark, write a module like fan_out and list it in __main__."""
