"""Runs torchvision's stock ImageFolder and steps as our own datasets and steps."""
