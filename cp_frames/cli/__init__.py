"""The `cp-frames` command and its table reader."""

from cp_frames._io.reading import scan_table
from cp_frames.cli.process import main

__all__ = ["main", "scan_table"]
