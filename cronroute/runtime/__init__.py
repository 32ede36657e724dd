"""What the library needs from the machine: clocks, threads, child processes and logs."""
