__global__ void turn(const float *x, float *out, int rows, int cols) {
    __shared__ float tile[TILE][TILE + 1];
    int top = blockIdx.y * TILE, left = blockIdx.x * TILE, i = threadIdx.x;
    for (int j = threadIdx.y; j < TILE; j += 4)
        if (top + j < rows && left + i < cols) tile[j][i] = x[(top + j) * cols + left + i];
    __syncthreads();
    for (int j = threadIdx.y; j < TILE; j += 4)
        if (left + j < cols && top + i < rows) out[(left + j) * rows + top + i] = tile[i][j];
}
