"""Benchmarks: `compare` (against other libraries), `alone` (retinue only) and `chart`."""
