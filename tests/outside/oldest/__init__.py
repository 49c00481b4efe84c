"""Outside libraries that need the environment of `make test-oldest`."""
