"""From a forward graph to a training step: gradients, optimizers and updates."""
