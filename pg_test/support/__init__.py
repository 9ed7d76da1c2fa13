"""Private PostgreSQL servers and real Synapses, for the tests, the benchmarks and the demo."""
