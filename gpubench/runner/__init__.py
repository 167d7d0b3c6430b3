"""The parent process: devices, rounds and the supervision of workers."""
