"""What each release stored. These files must open for good, so never write one of them again."""

from pathlib import Path

V0_1 = Path(__file__).with_name("v0_1")
V0_2 = Path(__file__).with_name("v0_2")
V0_3 = Path(__file__).with_name("v0_3")
