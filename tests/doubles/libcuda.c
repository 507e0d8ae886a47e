/* A libcuda.so.1 that has no functions of its own: it hands out those that libcuda.py gives it. */
void *(*find_function)(const char *name);

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags, int *status) {
    *function = find_function(name);
    if (status) *status = *function ? 0 : 1;
    return 0;
}

/* Stands in for any function, where a benchmark wants the cost of calling it alone. */
int succeed(void) { return 0; }
