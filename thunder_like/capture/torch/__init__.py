"""The parts of torch above its operators: modules, autograd, optimizers and modes."""
