"""Throwaway services and servers, shared by the tests and the benchmarks."""
