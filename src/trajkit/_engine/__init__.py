"""Engines: what turns a policy and envs into batches, inside one worker."""
