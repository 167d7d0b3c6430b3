"""What is computed: the op type, and the built-in ops with their kernels."""
