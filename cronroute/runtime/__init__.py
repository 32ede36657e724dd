"""What the library needs from the machine: clocks, threads and child processes."""
