"""The accuracy standard and the float64 formulas behind it, for the command line, the benchmarks and the tests."""
