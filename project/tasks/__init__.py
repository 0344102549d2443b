"""One package per workload. They build on `engine` and `data`, and never import each other."""
