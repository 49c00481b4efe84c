"""Small tools that know nothing of batches. Every package may import these modules."""
