"""The stepping loop, what it records, and how a recording becomes a batch."""
