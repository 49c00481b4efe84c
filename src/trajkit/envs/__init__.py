"""Small envs for tests and examples, and env wrappers."""
