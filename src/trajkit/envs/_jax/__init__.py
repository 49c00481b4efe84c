"""Pure JAX functions of one lane, as a VectorEnv. Importing these modules imports JAX."""
