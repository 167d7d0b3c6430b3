"""The child process: prepare, check and time cases on one device."""
