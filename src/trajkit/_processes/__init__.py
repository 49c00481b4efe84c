"""Child processes, and how to talk to them. Nothing here knows of workers or batches."""
