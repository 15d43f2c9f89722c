"""The manual, examples, benchmarks, type stubs, public API and command line."""
