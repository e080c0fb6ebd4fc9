"""The fault injector of the tests and the benchmarks. Declare a fault with `injector.fail_at`."""
