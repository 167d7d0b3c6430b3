kernel void saxpy(global const float *x, global const float *y, global float *out, ulong n, float a) {
    size_t i = get_global_id(0);
    if (i < n) out[i] = a * x[i] + y[i];
}
