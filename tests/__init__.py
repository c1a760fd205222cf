import os

# Tests run in several processes, whose threads would wait for each other. Numba needs a limit of
# its own: when it starts, it raises that of the OpenMP library that it shares with torch.
for library in ("OMP", "MKL", "OPENBLAS", "NUMBA"):
    os.environ[f"{library}_NUM_THREADS"] = "1"
