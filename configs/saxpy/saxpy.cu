__global__ void saxpy(const float *x, const float *y, float *out, unsigned long long n, float a) {
    unsigned long long i = (unsigned long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = a * x[i] + y[i];
}
