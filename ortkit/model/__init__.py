"""Finding and reading model files, and what a graph demands of its inputs."""
