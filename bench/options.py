"""What the command line tells a part."""

from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Options:
    quick: bool
    skip_growth: bool
    minutes: float
    burners: int
    simulator: Path
    standin: Path
