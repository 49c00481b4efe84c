"""Every kind of env as a BatchedEnv. Nothing here knows of the checks."""
