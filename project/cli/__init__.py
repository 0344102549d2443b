"""From a command line to a configuration, and what the programs print."""
