class BuildError(RuntimeError):
    """The native extension cannot be built or loaded. The text says why, and what to do."""
