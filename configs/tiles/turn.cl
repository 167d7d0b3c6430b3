kernel void turn(global const float *x, global float *out, int rows, int cols) {
    local float tile[TILE][TILE + 1];
    int top = get_group_id(1) * TILE, left = get_group_id(0) * TILE, i = get_local_id(0);
    for (int j = get_local_id(1); j < TILE; j += 4)
        if (top + j < rows && left + i < cols) tile[j][i] = x[(top + j) * cols + left + i];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int j = get_local_id(1); j < TILE; j += 4)
        if (left + j < cols && top + i < rows) out[(left + j) * rows + top + i] = tile[i][j];
}
