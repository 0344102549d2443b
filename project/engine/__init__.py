"""What a run is: configuration, the task and data base classes, optimisers, checkpoints and sweeps."""
