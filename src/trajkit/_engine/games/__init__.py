"""PettingZoo games: shown to the loop as one env with one policy, and then split by agent."""
