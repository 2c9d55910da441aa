// Implements `kernels.project`. The generator defines RunGroup and `project_onto_domain`.

extern "C" __global__ void __launch_bounds__(BLOCK_SIZE, 1)
    project(double* x, i64 size, const double* constants, GridMemory* grid) {
    if (RUN_GROUP_IS_GRID) Grid::attach(grid);
    project_onto_domain(x, int(size), constants);
}
