"""Scripts for trying, measuring and testing shmloader. They are not installed with it."""
