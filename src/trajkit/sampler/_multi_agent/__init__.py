"""Games with several agents, played by the stepping loop as if each were one env."""

from trajkit.sampler._multi_agent.worker import MultiAgentWorker

__all__ = ["MultiAgentWorker"]
