"""From a call on a sampler to its workers' engines, and back."""
