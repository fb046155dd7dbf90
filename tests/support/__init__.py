"""Keys, servers and clients shared by the tests, the benchmarks and the demo."""
