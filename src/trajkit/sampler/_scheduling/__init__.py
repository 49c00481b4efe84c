"""From a call on a sampler to its workers, and back."""
