"""How the training process and the workers talk to each other."""
